"""A container runtime on a lab's host, and the DaemonSet's settings to run it with."""

import contextlib
import json
import os
import re
from pathlib import Path

import yaml

from ovs_stt.lab.namespace import NETNS_FOLDER
from ovs_stt.lab.process import Process, run_command
from ovs_stt.lab.tools import find_tool
from tests.packaging.debian import CHECKOUT
from tests.support import PATIENCE, wait_until
from tools.image.__main__ import NAME

DAEMON_SET = (CHECKOUT / "packaging/kubernetes/ovs-stt.yaml").read_text()
POD = yaml.safe_load(DAEMON_SET)["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
CAPABILITIES = CONTAINER["securityContext"]["capabilities"]["add"]
CGROUPS = Path("/sys/fs/cgroup")

# From linux/capability.h.
_BITS = {"NET_ADMIN": 12, "NET_RAW": 13, "PERFMON": 38, "BPF": 39}
# `ctr` cannot drop them all at once.
_DEFAULT_CAPABILITIES = """AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW
    SETFCAP SETGID SETPCAP SETUID SYS_CHROOT"""
_OWN_FILES = """
mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup2 /sys/fs/cgroup
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 node $folder; done
mount --make-rshared /
hostname $0
echo ready
# A shell, because the first process must reap orphans.
while sleep 3600; do :; done
"""


def arguments_on(host):
    return [word.replace("$(NODE_IP)", host.address) for word in CONTAINER["args"]]


def assert_confined(pid):
    """The process has the pod's capabilities and no other, a seccomp filter, and no view of the host."""
    status = dict(re.findall(r"(\w+):\s*(.*)", Path(f"/proc/{pid}/status").read_text()))
    wanted = sum(1 << _BITS[name] for name in CAPABILITIES)
    assert (int(status["CapEff"], 16), int(status["CapBnd"], 16)) == (wanted, wanted)
    assert (status["Seccomp"], status["NoNewPrivs"], status["NSpid"].split()[-1]) == ("2", "1", "1")
    mounts = [line.split() for line in Path(f"/proc/{pid}/mounts").read_text().splitlines()]
    assert {"/", "/sys", "/proc/sys"} <= {mount[1] for mount in mounts if mount[3].startswith("ro")}
    assert "bpf" not in {mount[2] for mount in mounts}


class Node:
    """A lab's host with its own processes, /run, /var/lib and control group. Use it in a `with` statement."""

    def __init__(self, host):
        self.host = host
        self.cgroup = f"/{host.netns}"

    def __enter__(self):
        # Not `ip netns exec`, which would hide the control groups.
        enter = ["nsenter", f"--net={NETNS_FOLDER / self.host.netns}"]
        apart = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
        self._outside = self._start("node", [*enter, *apart, "sh", "-ec", _OWN_FILES, self.host.name])
        self._outside.wait_for_output("ready", PATIENCE)
        spaces = f"/proc/{self._outside.pid}/ns"
        self._enter = ["nsenter", f"--target={self._outside.pid}", "--mount", "--net", "--uts"]
        self._enter.append(f"--pid={spaces}/pid_for_children")
        return self

    def __exit__(self, *_):
        self._outside.kill()
        # pytest shows this only with a failure.
        for log in self.host.directory.glob("*.log"):
            print(f"--- {log.stem} on {self.host.name}", *log.read_text().splitlines()[-15:], sep="\n")
        wait_until(self._remove_cgroups, "the end of the node's processes")

    def run(self, *command, **settings):
        return run_command([*self._enter, *map(str, command)], **{"timeout": 10 * PATIENCE, **settings})

    def spawn(self, name, *command):
        return self._start(name, [*self._enter, *map(str, command)])

    def cgroup_folders(self):
        """One under version 2, and one for each hierarchy under version 1."""
        tops = [CGROUPS] if (CGROUPS / "cgroup.procs").exists() else CGROUPS.iterdir()
        return sorted({top.resolve() / self.host.netns for top in tops})

    def start_containerd(self, cri=""):
        """`cri` holds the settings of its plugin for Kubernetes, which is otherwise off."""
        unwanted = ["io.containerd.internal.v1.opt", *([] if cri else ["io.containerd.grpc.v1.cri"])]
        config = self.host.directory / "containerd.toml"
        config.write_text(f"version = 2\ndisabled_plugins = {json.dumps(unwanted)}\n{cri}")
        containerd = self.spawn("containerd", find_tool("containerd"), "--config", config)
        containerd.wait_for_output("successfully booted", 10 * PATIENCE)

    def run_container(self, name, *options):
        command = ["ctr", "run", "--rm", "--net-host", f"--cgroup={self.cgroup}/{name}"]
        return self.spawn(name, *command, *options)

    def run_like_the_pod(self, files=None, capabilities=CAPABILITIES):
        """From the imported image, or from a folder of `built.image_files`."""
        options = ["--seccomp", "--read-only", *(f"--cap-add=CAP_{name}" for name in capabilities)]
        options += [
            f"--cap-drop=CAP_{name}" for name in _DEFAULT_CAPABILITIES.split() if name not in capabilities
        ]
        if files:
            variables = json.loads((files / "config.json").read_text())["config"]["Env"]
            options += [*(f"--env={variable}" for variable in variables), "--rootfs"]
        source = files / "root" if files else NAME
        return self.run_container("ovs-stt", *options, source, "ovs-stt", "ovs-stt", *arguments_on(self.host))

    def stt(self, *arguments, check=True):
        """Runs `ovs-stt` in the container of `run_like_the_pod`."""
        return self.run(
            "ctr", "task", "exec", "--exec-id=command", "ovs-stt", "ovs-stt", *arguments, check=check
        )

    def signal(self, name):
        self.run("ctr", "task", "kill", f"--signal={name}", "ovs-stt")

    def find_process(self, *words):
        """The machine's ID of the one process in a container of this node whose command has these words."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                command = (folder / "cmdline").read_text().split("\0")
                if self.cgroup in (folder / "cgroup").read_text() and set(words) <= set(command):
                    found.append(int(folder.name))
        (pid,) = found
        return pid

    def _start(self, name, command):
        process = Process(
            command, f"{name} on {self.host.name}", self.host.directory / f"{name}.log", os.environ
        )
        self.host.processes.append(process)
        return process

    def _remove_cgroups(self):
        for top in self.cgroup_folders():
            for folder, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not any(folder.exists() for folder in self.cgroup_folders())
