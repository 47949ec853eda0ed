"""The OpenFlow controller, run through its command in a namespace of the lab."""

import json
import signal
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection
from typing import Any

from ovs_stt.lab.daemon import STT_COMMAND
from ovs_stt.lab.namespace import Argument, Namespace
from ovs_stt.lab.service import Service
from ovs_stt.lab.waiting import DEFAULT_TIMEOUT

STATUS_PORT = 9653


def connect_arguments(dpid: int, target: str, bridge: str = "br0") -> list[str]:
    """The arguments of ovs-vsctl that hand a bridge to the controller at `target`."""
    return [
        *("set", "bridge", bridge, "fail_mode=secure", f"other_config:datapath-id={dpid:016x}"),
        *("--", "set-controller", bridge, target),
        *("--", "set", "controller", bridge, "connection_mode=out-of-band", "max_backoff=1000"),
    ]


class Controller(Service):
    """Write `path`, then start it."""

    def __init__(self, host: Namespace) -> None:
        super().__init__(host, "controller")
        self.path = host.directory / "networks.yaml"

    def start(self, command: Sequence[Argument] = (), env: Mapping[str, str] | None = None) -> None:
        """`command` takes the place of `ovs-stt controller FILE`."""
        process = self._spawn(command or [*STT_COMMAND, "controller", self.path], env)
        process.wait_for_output("listening for switches")

    def reload(self, text: str) -> None:
        """Replace the file, and wait until the controller has taken or refused it."""

        def verdicts() -> int:
            output = self.process.output()
            return output.count("reloaded ") + output.count("reload refused")

        before = verdicts()
        self.path.write_text(text)
        self.process.send_signal(signal.SIGHUP)
        self.process.wait_for(lambda: verdicts() > before, "the reload")

    def fetch(self, path: str, method: str = "GET") -> tuple[int, str]:
        """An HTTP status and body."""
        connection = HTTPConnection("127.0.0.1", STATUS_PORT, timeout=DEFAULT_TIMEOUT)
        try:
            with self._host.entered():
                connection.connect()
            connection.request(method, path)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def status(self) -> Any:
        return json.loads(self.fetch("/status")[1])
