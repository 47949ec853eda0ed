"""What the tests of the commands share."""

import json
import os
import socket
import sysconfig

from ovs_stt.ovs.rundir import control_path, socket_address
from tests.support import PATIENCE, ping

WIDE_KEY = 0xFEDCBA9876543211
# A user's shell, in which `ovs-stt` is the installation under test.
USER_PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin", "/sbin"])
# Nobody, but able to read the interpreter wherever it is installed.
AS_NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]


def refusal(result):
    """The one message of a command that failed as it should."""
    assert result.returncode == 1, result
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("ovs-stt: ")
    return line


def device_names(host):
    return {link["ifname"] for link in host.ip_json("link show")}


def add_tunnel(a, b, key=WIDE_KEY, addresses=None):
    """Gives both hosts a device stt1, with 198.51.100.1 and .2."""
    for host, remote in zip((a, b), reversed(addresses or (a.address, b.address)), strict=True):
        host.stt("link", "add", "stt1", "remote", remote, "key", key)
        host.sysctl({"net.ipv6.conf.stt1.disable_ipv6": 1})
        host.add_addresses("stt1", f"198.51.100.{host.number}/24")


def start_tunnel(lab):
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    add_tunnel(a, b)
    ping(a, "198.51.100.2")
    return a, b


def connect_to_control(host):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE)
    with socket_address(control_path(host.rundir, host.daemon.pid)) as address:
        client.connect(address)
    return client


def request(method, *params, id=1):
    return json.dumps({"id": id, "method": method, "params": params}).encode()
