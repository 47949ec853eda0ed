"""Questions about a lab's host."""

from ovs_stt.daemon.client import fetch_report


def report(host):
    """What `ovs-stt show --json` prints, without the time that Python takes to start."""
    return fetch_report(host.rundir)


def mac_of(namespace, device="eth0"):
    return namespace.ip_json(f"link show dev {device}")[0]["address"]
