"""The installed script, between a real switch and a real daemon. The test plays systemd's part."""

from ovs_stt.cli.main import main
from tests.install.trees import SCRIPT
from tests.support import wait_until


def test_the_switch_falls_back_and_returns_without_a_restart(root, make_lab):
    main(["install", "--root", str(root)])
    host = make_lab(hosts=2).hosts[0]
    link = host.rundir / "stt-switch.sock"

    def tell(event, result="success"):
        host.run(str(root / SCRIPT), event, env={"SERVICE_RESULT": result, "OVS_STT_RETRY_SECONDS": "0"})
        return link.readlink().name

    def stt_port_works():
        return host.switch.vsctl("get", "interface", "stt0", "ofport") not in ("-1", "[]")

    # A boot on which the daemon cannot start.
    host.switch.database.start()
    assert tell("daemon-ended", "exit-code") == tell("switch-starting") == "db.sock"
    host.switch.vswitchd.database_socket = link
    host.switch.vswitchd.start()
    host.switch.add_bridge("br0")
    host.run(
        "ovs-vsctl", "add-port", "br0", "stt0", "--", "set", "interface", "stt0", "type=stt", check=False
    )
    assert not stt_port_works()

    host.daemon.start()
    assert tell("daemon-ready") == "stt.sock"
    wait_until(stt_port_works, "a number for the STT port")

    # Neither a crash nor a start that was called off takes the ports from the switch.
    host.daemon.kill()
    assert tell("daemon-ended", "signal") == tell("daemon-ended", "success") == "stt.sock"

    # Nor does a start that fails, since the keeper serves the switch. Only a new connection falls back.
    assert tell("daemon-ended", "exit-code") == "db.sock"
    host.switch.add_bridge("br1")
    assert stt_port_works()
    assert host.switch.vsctl("get", "interface", "br1", "ofport") == "65534"
    assert host.switch.vswitchd.running
