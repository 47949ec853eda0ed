"""One boot of a guest. It cannot change this machine's files, and has no network to the outside."""

import os
import random
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tools.guest import nics
from tools.guest.root import CHECKOUT, Root

JOB_FOLDER_IN_GUEST = Path("/run/job")

_BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
# Nothing loads these two on demand in a guest without udev. The others, the kernel loads by itself.
_PRELOADED_MODULES = ("openvswitch", "tun")
# By architecture: the emulator, its options, and the console.
_EMULATORS = {
    "amd64": ("qemu-system-x86_64", ("-cpu", "qemu64,+rdrand"), "ttyS0"),
    "arm64": ("qemu-system-aarch64", ("-machine", "virt", "-cpu", "neoverse-n1"), "ttyAMA0"),
}
_KERNEL_OPTIONS = (
    "quiet panic=-1 oops=panic hostname=guest",
    # The emulator shares its CPUs with other work, so time may jump.
    "nowatchdog no_timer_check tsc=reliable rcupdate.rcu_cpu_stall_suppress=1",
    # For speed. With fixed addresses QEMU reuses the code it translated for an earlier process.
    "norandmaps nokaslr mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 apparmor=0",
    "rcupdate.rcu_expedited=1",
)


class Machine:
    """Runs `command` in the checkout and powers off. The guest may write to `job_folder` alone.

    `folders` are further ones to see. With `count_instructions`, each takes a nanosecond of the guest's time.
    """

    def __init__(
        self,
        root: Root,
        job_folder: Path,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        *,
        cpus: int = 1,
        folders: Sequence[Path] = (),
        count_instructions: bool = False,
    ) -> None:
        self._console = job_folder / "console.log"
        self._status = job_folder / "status"
        self.output = job_folder / "output.log"
        self.output.write_text("")
        self._status.write_text("")
        variables = {**root.environment, **(environment or {}), "OVS_STT_GUEST": root.release}
        (job_folder / "run.sh").write_text(_job_script(command, variables))
        timing = ["tcg", "-icount", "shift=0,sleep=off"] if count_instructions else ["tcg,thread=multi"]
        emulator, hardware, serial_port = _EMULATORS[root.architecture]
        qemu = [
            *(find_tool(emulator), "-accel", *timing),
            *(*hardware, "-smp", str(cpus), "-m", "2048"),
            *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *(
                "-kernel",
                str(root.kernel.image),
                "-append",
                " ".join([f"console={serial_port}", *_KERNEL_OPTIONS]),
            ),
            *("-initrd", str(_make_initramfs(root, job_folder, folders))),
            *("-virtfs", "local,path=/,mount_tag=outside,security_model=none,readonly=on,multidevs=remap"),
            *("-virtfs", f"local,path={job_folder},mount_tag=job,security_model=none"),
            *nics.qemu_arguments(),
        ]
        scheduling = _in_lockstep() if count_instructions else []
        wire_and_run = f'echo "$0" | {find_tool("ip")} -batch - && exec "$@"'
        alone = [find_tool("unshare"), "--net", "sh", "-c", wire_and_run, "\n".join(nics.wiring_commands())]
        with self._console.open("w") as console:
            self._qemu = subprocess.Popen(
                [find_tool("setpriv"), "--pdeathsig", "KILL", *alone, *scheduling, *qemu],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    @property
    def running(self) -> bool:
        return self._qemu.poll() is None

    @property
    def status(self) -> int | None:
        """The command's exit status, or None if it has not ended by itself."""
        text = self._status.read_text()
        return int(text) if text else None

    def follow(self, path: Path) -> Iterator[str]:
        """The lines that the guest writes to a file, as they come, until it ends."""
        with path.open("rb") as file:
            unfinished, running = b"", True
            while running:
                time.sleep(0.2)
                running = self.running
                *lines, unfinished = (unfinished + file.read()).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)
        if unfinished:
            yield unfinished.decode(errors="replace")

    def last_words(self, lines: int = 60) -> str:
        """The end of the console and of the command's output."""
        return "\n".join(
            f"--- {path.name}\n" + "\n".join(path.read_text(errors="replace").splitlines()[-lines:])
            for path in (self._console, self.output)
        )

    def stop(self) -> None:
        self._qemu.kill()
        self._qemu.wait()


def _in_lockstep() -> list[str]:
    """A prefix for QEMU. Its main thread, which serves the TAPs, then always interrupts the guest's CPU.

    Otherwise this machine's load would decide how many packets each of the guest's interrupts finds.
    """
    cpu = random.choice(list(os.sched_getaffinity(0)))
    return [find_tool("taskset"), "--cpu-list", str(cpu), find_tool("chrt"), "--fifo", "--reset-on-fork", "1"]


def _job_script(command: Sequence[str], environment: Mapping[str, str]) -> str:
    variables = [f"{name}={value}" for name, value in environment.items()]
    return f"""
        export PATH=/usr/sbin:/usr/bin
        modprobe --all {" ".join(_PRELOADED_MODULES)}
        cd {shlex.quote(str(CHECKOUT))}
        {shlex.join(["env", *variables, *command])} >{JOB_FOLDER_IN_GUEST}/output.log 2>&1 </dev/null
        echo $? >{JOB_FOLDER_IN_GUEST}/status
        /run/busybox poweroff -f
    """


def _make_initramfs(root: Root, job_folder: Path, folders: Sequence[Path]) -> Path:
    tree, archive = job_folder / "initramfs", job_folder / "initramfs.cpio"
    for folder in ("bin", "modules"):
        (tree / folder).mkdir(parents=True)
    shutil.copy(root.busybox, tree / "bin/busybox")
    shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")
    (tree / "init").chmod(0o755)
    for position, module in enumerate(root.kernel.module_files(*_BOOT_MODULES)):
        shutil.copy(module, tree / f"modules/{position:02}-{module.name}")
    places = [(root.folder, Path("/")), (root.kernel.modules.parent, Path("/usr/lib/modules"))]
    places += [(root.kernel.boot, Path("/boot"))] if root.kernel.boot.exists() else []
    places += [(folder.resolve(), folder) for folder in (*root.shared_folders, *folders)]
    (tree / "folders").write_text("".join(f"{source}\n{target}\n" for source, target in places))
    pack = 'cd "$1" && find . | "$0" cpio -o -H newc >"$2"'
    run_command(["sh", "-c", pack, find_tool("busybox"), str(tree), str(archive)])
    shutil.rmtree(tree)
    return archive
