#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process: put its files together, and run /run/job/run.sh among them.
set -e
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /outside /changes /new
for module in /modules/*.ko; do insmod "$module"; done

# The outer machine's files are read-only, so all of them may be cached.
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" outside /outside
mount -t tmpfs changes /changes

# Each line names a folder outside, then its place here. Writes land in the guest's memory.
while read -r source && read -r target; do
    changes=$(mktemp -d /changes/XXXXXX)
    mkdir -p "$changes/upper" "$changes/work" "/new$target"
    mount -t overlay -o "lowerdir=/outside$source,upperdir=$changes/upper,workdir=$changes/work" files "/new$target"
done </folders

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs dev /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts devpts /new/dev/pts
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
mount -t tmpfs run /new/run
mkdir /new/run/job
mount -t 9p -o "$options" job /new/run/job
cp /bin/busybox /new/run/busybox
exec switch_root /new /bin/sh /run/job/run.sh
