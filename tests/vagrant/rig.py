"""Vagrant and a private libvirtd, in namespaces of their own."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support import wait_until

HERE = Path(__file__).parent
VAGRANT_DIRECTORY = HERE.parents[1] / "vagrant"

# Logging in takes an emulated guest seconds, so commands share one connection.
_SSH_SETTINGS = """\
ControlMaster auto
ControlPath /run/ssh-%n
ControlPersist 600
ConnectTimeout 120
ServerAliveInterval 30
"""


class Rig:
    def __init__(self, directory):
        self.directory = directory
        self.environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(directory),
            "LANG": "C.UTF-8",
            "VAGRANT_HOME": str(directory / "home"),
            "VAGRANT_DOTFILE_PATH": str(directory / "machines"),
            "VAGRANT_CHECKPOINT_DISABLE": "1",
            "VAGRANT_DEFAULT_PROVIDER": "libvirt",
            "OVS_STT_BOX": "ovs-stt/lab",
            "OVS_STT_CPUS": "1",
        }

    def __enter__(self):
        (self.directory / "home").mkdir()
        shutil.copy(HERE / "emulation.rb", self.directory / "home" / "Vagrantfile")
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        with open(self.directory / "libvirtd.log", "w") as log:
            self._unshare = subprocess.Popen(
                [*unshare, "bash", HERE / "libvirtd.sh", self.directory / "libvirt"],
                env=self.environment,
                stdout=log,
                stderr=log,
            )
        children = Path(f"/proc/{self._unshare.pid}/task/{self._unshare.pid}/children")
        wait_until(children.read_text, "the namespaces", 30)
        self.pid = int(children.read_text())
        try:
            # Before the mounts are made, the socket could be that of a libvirtd of the machine itself.
            wait_until((self.directory / "libvirt/var/lib/libvirt/images").exists, "the mounts", 30)
            wait_until(Path(f"/proc/{self.pid}/root/run/libvirt/libvirt-sock").exists, "libvirtd", 60)
        except BaseException:
            print((self.directory / "libvirtd.log").read_text())
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        # The kernel ends every process of a PID namespace with its first one.
        if self._unshare.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        self._unshare.wait()
        shutil.rmtree(self.directory)

    def run(self, *command, check=True):
        enter = [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wdns={VAGRANT_DIRECTORY}",
        ]
        result = subprocess.run(
            [*enter, *command], env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not check or result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
        return result

    def learn_addresses(self):
        (self.directory / "ssh").write_text(_SSH_SETTINGS + self.run("vagrant", "ssh-config").stdout)

    def on(self, machine, script, check=True):
        """Runs shell commands as root in a guest."""
        command = f"sudo bash -ec {shlex.quote(script)}"
        return self.run("ssh", "-F", self.directory / "ssh", machine, command, check=check)
