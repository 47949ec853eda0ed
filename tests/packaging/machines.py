"""Debian hosts under a real systemd, as containers or as QEMU guests, on a bridge in a lab."""

import os
import re
import secrets
import shlex
import subprocess

from ovs_stt.lab.namespace import NETNS_FOLDER
from ovs_stt.lab.process import Process
from ovs_stt.lab.tools import find_tool

_PATIENCE = 1800
_SHELL_PORT = 2222

# Each connection gets a root shell. Only the lab's own namespace can reach it.
_FILES = {
    "etc/systemd/system/test-shell.socket": f"[Socket]\nListenStream={_SHELL_PORT}\nAccept=yes\n",
    "etc/systemd/system/test-shell@.service": (
        "[Service]\nExecStart=-/bin/bash\nStandardInput=socket\nKillMode=process\nWorkingDirectory=/root\n"
    ),
    # Port 9 takes bulk TCP.
    "etc/systemd/system/test-discard.socket": "[Socket]\nListenStream=9\nAccept=yes\n",
    "etc/systemd/system/test-discard@.service": (
        "[Service]\nExecStart=-/bin/cat\nStandardInput=socket\nStandardOutput=null\n"
    ),
    # An emulated CPU on a busy machine can need more than the usual 90 seconds.
    "etc/systemd/system.conf.d/test.conf": "[Manager]\nDefaultTimeoutStartSec=900\n",
    "etc/fstab": "",
}

# systemd-nspawn wants a control group of its own, and Debian 13's systemd only version 2.
_IN_CGROUP = """
mount -t cgroup2 cgroup2 /sys/fs/cgroup
group=/sys/fs/cgroup/$0
mkdir $group
sh -c 'echo $$ >$0/cgroup.procs; exec "$@"' $group "$@" &
trap 'echo 1 >$group/cgroup.kill' TERM
wait; wait
until find $group -depth -type d -delete; do sleep 0.2; done
"""


def add_underlay(lab):
    """The namespace from which the machines are started and reached."""
    underlay = lab.add_namespace("underlay")
    underlay.ip("link add br0 type bridge")
    underlay.add_addresses("br0", "192.0.2.254/24")
    return underlay


class Machine:
    """Host N has the address 192.0.2.N on eth0. Use it in a `with` statement."""

    datapath: str

    def __init__(self, debian, underlay, number, folder):
        self.name, self.number, self.address = f"host{number}", number, f"192.0.2.{number}"
        self._underlay, self._folder = underlay, folder
        self._base, self._root, self._changes = debian.root, folder / "root", folder / "changes"
        for place in (self._root, self._changes, folder / "work"):
            place.mkdir(parents=True)
        for name, text in {**_FILES, **self._own_files()}.items():
            (self._changes / name).parent.mkdir(parents=True, exist_ok=True)
            (self._changes / name).write_text(text)
        units = self._changes / "etc/systemd/system"
        (units / "multi-user.target.wants").mkdir()
        for unit in ("test-shell.socket", "test-discard.socket", "test-address.service"):
            (units / "multi-user.target.wants" / unit).symlink_to(f"../{unit}")
        for timer in self._base.glob("etc/systemd/system/timers.target.wants/*"):
            (units / timer.name).symlink_to(os.devnull)

    def _with_root(self, *command):
        """The command in a mount namespace in which `_root` is Debian's root with this host's changes."""
        layers = f"lowerdir={self._base},upperdir={self._changes},workdir={self._folder}/work"
        mount = shlex.join(["mount", "-t", "overlay", "-o", layers, "overlay", str(self._root)])
        return ["unshare", "--mount", "sh", "-ec", f'{mount}; exec "$@"', "-", *command]

    def _own_files(self):
        return {
            "etc/hostname": f"{self.name}\n",
            "etc/hosts": f"127.0.0.1 localhost {self.name}\n",
            "etc/systemd/system/test-address.service": (
                "[Unit]\nAfter=network.target\n[Service]\nRestart=on-failure\nRestartSec=2\n"
                f"ExecStart=/bin/sh -ec 'ip address add {self.address}/24 dev eth0; ip link set eth0 up'\n"
            ),
        }

    def __enter__(self):
        # Not `ip netns exec`, which would hide the control groups.
        enter = ["nsenter", f"--net={NETNS_FOLDER / self._underlay.netns}"]
        command = [str(word) for word in (*enter, *self._prepare_boot())]
        self._process = Process(command, self.name, self._folder / "console.log", os.environ)
        return self

    def __exit__(self, *_):
        self._process.stop()
        subprocess.run(["rm", "-rf", "--one-file-system", self._folder], check=True)

    def _prepare_boot(self):
        raise NotImplementedError

    def wait_for_boot(self):
        def answers():
            with self._underlay.socket() as connection:
                connection.settimeout(3)
                return connection.connect_ex((self.address, _SHELL_PORT)) == 0

        self._process.wait_for(answers, "the boot", _PATIENCE)
        self.run("systemctl start openvswitch-switch")

    def attempt(self, script):
        """Runs commands as root. Gives the exit status, and standard output and error together."""
        with self._underlay.socket() as connection:
            connection.settimeout(_PATIENCE)
            connection.connect((self.address, _SHELL_PORT))
            line = f'bash -ec {shlex.quote(script)} </dev/null 2>&1; echo "[exit $?]"; exit\n'
            connection.sendall(line.encode())
            received = b""
            while not (end := re.search(rb"\[exit (\d+)\]\n\Z", received)):
                more = connection.recv(65536)
                assert more, f"{self.name} hung up on `{script}` after:\n{received.decode()}"
                received += more
        return int(end[1]), received[: end.start()].decode().strip()

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, f"`{script}` failed on {self.name}:\n{output}"
        return output


class Container(Machine):
    """Quick, but on this machine's kernel, and so with Open vSwitch's userspace datapath."""

    datapath = "netdev"

    def _prepare_boot(self):
        # The switch's unit would fail for want of its kernel module.
        loader = self._changes / "usr/share/openvswitch/scripts/ovs-kmod-ctl"
        loader.parent.mkdir(parents=True)
        loader.symlink_to("/bin/true")
        name = f"stt-test-{secrets.token_hex(4)}"
        return self._with_root(
            *("sh", "-c", _IN_CGROUP, name),
            *(find_tool("systemd-nspawn"), "--boot", "--register=no", "--keep-unit", "--link-journal=no"),
            *(f"--directory={self._root}", f"--machine={name}", f"--network-veth-extra={self.name}:eth0"),
            *("--capability=CAP_BPF,CAP_PERFMON,CAP_IPC_LOCK", "--system-call-filter=bpf"),
            *("--console=read-only", "--timezone=off", "--resolv-conf=off"),
        )

    def wait_for_boot(self):
        self._process.wait_for(lambda: f"{self.name}@" in self._underlay.ip("link show"), "the veth")
        self._underlay.ip(f"link set {self.name} master br0 up")
        super().wait_for_boot()


class Guest(Machine):
    """Debian's own kernel on an emulated CPU. That is slow, so the package is unpacked before the boot."""

    datapath = "system"

    def _prepare_boot(self):
        install = "apt-get -qq install /root/ovs-stt_*.deb && apt-cache gencaches"
        subprocess.run(self._with_root("chroot", self._root, "sh", "-c", install), check=True)
        disk = self._folder / "disk.img"
        make_disk = self._with_root(find_tool("mke2fs"), "-q", "-t", "ext4", "-d", self._root, disk, "3G")
        subprocess.run(make_disk, check=True)
        self._underlay.ip(f"tuntap add {self.name} mode tap vnet_hdr", f"link set {self.name} master br0 up")
        (kernel,), (initrd,) = self._base.glob("boot/vmlinuz-*"), self._base.glob("boot/initrd.img-*")
        options = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 nowatchdog no_timer_check"
        # With fixed addresses QEMU reuses the code that it translated for an earlier process.
        for_speed = "norandmaps nokaslr mitigations=off cryptomgr.notests audit=0"
        return [
            *("setpriv", "--pdeathsig", "KILL", find_tool("qemu-system-x86_64")),
            *("-accel", "tcg", "-cpu", "qemu64,+rdrand", "-m", "1024"),
            *("-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-kernel", kernel, "-initrd", initrd, "-append", f"{options} {for_speed}"),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=underlay,ifname={self.name},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=underlay,romfile=,mac=52:54:00:00:00:{self.number:02x}"),
        ]
