"""The read-only HTTP address: /status, /metrics, /trace, and /inventory for the preview of a reload."""

from __future__ import annotations

import json
import logging
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NoReturn
from urllib.parse import parse_qs

from ..config import Endpoint
from ..policy.report import Report
from . import metrics, server

_log = logging.getLogger(__name__)


class StatusServer:
    def __init__(
        self,
        endpoint: Endpoint,
        make_report: Callable[[], Report],
        make_inventory: Callable[[], Report],
        make_trace: Callable[[str, str], Report],
    ) -> None:
        self.make_trace = make_trace
        self.make_inventory = make_inventory
        self.make_report = make_report
        self._socket = server.bind(endpoint, "status")
        _log.info("serving http://%s/status and /metrics", endpoint)

    def serve_forever(self) -> NoReturn:
        server.serve_forever(self._socket, self._serve)

    def _serve(self, client: socket.socket, address: Any) -> None:
        with closing(client), suppress(OSError):
            _Handler(client, address, self)  # type: ignore[arg-type]


class _Handler(BaseHTTPRequestHandler):
    server: StatusServer  # type: ignore[assignment]
    timeout = 10

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path in ("/", "/status"):
            self._answer("application/json", json.dumps(self.server.make_report()).encode() + b"\n")
        elif path == "/inventory":
            self._answer("application/json", json.dumps(self.server.make_inventory()).encode() + b"\n")
        elif path == "/trace" and len(ports := parse_qs(query).get("port", ())) == 2:
            self._answer("application/json", json.dumps(self.server.make_trace(*ports)).encode() + b"\n")
        elif path == "/metrics":
            self._answer(metrics.CONTENT_TYPE, metrics.render_metrics(self.server.make_report()))
        else:
            self.send_error(HTTPStatus.NOT_FOUND, "Try /status or /metrics")

    def _answer(self, content_type: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)
