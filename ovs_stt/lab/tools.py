"""Find the programs that the lab runs, and name the package of a missing one."""

import os
import shutil

from ovs_stt.errors import SttError

_DEBIAN_PACKAGES = {
    "bridge": "iproute2",
    "ip": "iproute2",
    "nft": "nftables",
    "ovs-appctl": "openvswitch-switch",
    "ovs-dpctl": "openvswitch-switch",
    "ovs-ofctl": "openvswitch-switch",
    "ovs-vsctl": "openvswitch-switch",
    "ovs-vswitchd": "openvswitch-switch",
    "ovsdb-client": "openvswitch-switch",
    "ovsdb-server": "openvswitch-switch",
    "ovsdb-tool": "openvswitch-switch",
    "ping": "iputils-ping",
    "setpriv": "util-linux",
    "ss": "iproute2",
    "tc": "iproute2",
    "wg": "wireguard-tools",
}


def search_path() -> str:
    """$PATH and the system folders, which `su` without a login shell leaves out."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])


def require_tools(*tools: str) -> None:
    """Raise one error that names every missing program and the packages to install."""
    missing = [tool for tool in tools if not shutil.which(tool, path=search_path())]
    if missing:
        packages = sorted({_DEBIAN_PACKAGES.get(tool, os.path.basename(tool)) for tool in missing})
        raise SttError(
            f"cannot find {', '.join(missing)}; on Debian or Ubuntu run: apt-get install {' '.join(packages)}"
        )


def find_tool(tool: str) -> str:
    """The full path of a program."""
    require_tools(tool)
    return shutil.which(tool, path=search_path()) or tool
