#!/bin/bash
# Runs libvirtd as the first process of new network, mount and PID namespaces, with its state in $1.
# Guests are emulated and cannot reach the machine's network. Ending this process ends them all.
set -euo pipefail

state=$1

mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /run
for directory in /etc/libvirt /var/lib/libvirt /var/log/libvirt /var/cache/libvirt; do
    mkdir -p "$state$directory"
    mount --bind "$state$directory" "$directory"
done
# libvirtd would open it just to probe QEMU's features.
[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm
ip link set lo up

cat >/etc/libvirt/qemu.conf <<'EOF'
user = "root"
group = "root"
security_driver = "none"
cgroup_controllers = []
namespaces = []
stdio_handler = "file"
remember_owner = 0
EOF
cat >/etc/libvirt/libvirtd.conf <<'EOF'
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_rw_perms = "0700"
EOF
mkdir -p /var/lib/libvirt/images

# The shell stays to reap the guests, which detach themselves from libvirtd.
libvirtd &
wait
