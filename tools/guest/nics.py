"""The guest's emulated NICs: two of each model, joined to each other and to nothing else."""

from dataclasses import dataclass
from pathlib import Path

from ovs_stt.errors import SttError
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool


@dataclass(frozen=True)
class Model:
    device: str
    module: str
    drivers: str
    # On a hub the NIC cuts a TSO frame into packets. A TAP with a virtio header takes the frame whole.
    on_taps: bool = False


MODELS = {
    "e1000": Model("e1000", "e1000", "pci/drivers/e1000"),
    "e1000e": Model("e1000e", "e1000e", "pci/drivers/e1000e"),
    "virtio-net": Model("virtio-net-pci", "virtio_net", "virtio/drivers/virtio_net", on_taps=True),
    "vmxnet3": Model("vmxnet3", "vmxnet3", "pci/drivers/vmxnet3", on_taps=True),
}
_LARGEST_MTU = 9000


def qemu_arguments() -> list[str]:
    arguments = []
    for number, model in enumerate(MODELS.values()):
        for end in _ends(number):
            tap = f"tap,ifname={end},vnet_hdr=on,script=no,downscript=no"
            backend = tap if model.on_taps else f"hubport,hubid={number}"
            arguments += [
                "-netdev",
                f"{backend},id={end}",
                "-device",
                f"{model.device},netdev={end},romfile=",
            ]
    return arguments


def wiring_commands() -> list[str]:
    """For `ip -batch`, in QEMU's own network namespace. Without addresses, that stays silent."""
    commands = []
    for number, model in enumerate(MODELS.values()):
        if model.on_taps:
            bridge = f"bridge{number}"
            commands.append(f"link add name {bridge} type bridge mcast_snooping 0")
            for end in _ends(number):
                commands.append(f"tuntap add dev {end} mode tap vnet_hdr")
                commands.append(f"link set dev {end} master {bridge} mtu {_LARGEST_MTU} txqueuelen 10000")
            for device in (bridge, *_ends(number)):
                commands += [f"link set dev {device} addrgenmode none", f"link set dev {device} up"]
    return commands


def emulated_nics(model: str) -> list[str]:
    """In the guest: the names of the two NICs of a model. Pass them to Lab as `nics`."""
    run_command([find_tool("modprobe"), MODELS[model].module])
    names = sorted(path.name for path in Path("/sys/bus", MODELS[model].drivers).glob("*/net/*"))
    if len(names) != 2:
        raise SttError(f"expected two free {model} NICs, found {names}; does another lab hold them?")
    return names


def _ends(number: int) -> tuple[str, str]:
    return f"nic{number}a", f"nic{number}b"
