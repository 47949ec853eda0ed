"""Turns the file into a `Config`, or refuses it whole at its first fault."""

from __future__ import annotations

from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError

from . import values
from .document import ConfigError, Node, Unique, quote, read_document
from .model import Config, Endpoint, Host, Learning, TlsFiles
from .networks import LEARNING_MAXIMA, NetworkReader, read_learning

OPENFLOW_PORT: Final = 6653
STATUS_PORT: Final = 9653
_MAX_FILE_BYTES: Final = 64 * 2**20
# Top-level fields with this start are skipped: they hold what aliases refer to.
_EXTENSION: Final = "x-"


def load_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SttError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise SttError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MB; is it the controller's file?")
    try:
        return parse_config(data, path.parent)
    except ConfigError as error:
        raise ConfigError(error.line, error.cause, str(path)) from None


def parse_config(data: bytes, directory: Path = Path()) -> Config:
    """File names in `data` are relative to `directory`."""
    optional = ["listen", "status", "tls", "unlisted_ports", *LEARNING_MAXIMA]
    document = read_document(data)
    own = {
        name: entry for name, entry in document.entries("the file").items() if not name.startswith(_EXTENSION)
    }
    fields = Node(document.line, own).fields("the file", ["hosts", "networks"], optional)
    listen = Endpoint(values.LOOPBACK, OPENFLOW_PORT)
    status = None if "status" in fields else Endpoint(values.LOOPBACK, STATUS_PORT)
    if "listen" in fields:
        listen = values.endpoint(fields["listen"], "listen", OPENFLOW_PORT)
    if "status" in fields and not values.is_off(fields["status"]):
        status = values.endpoint(fields["status"], "status", STATUS_PORT)
        if status == listen:
            raise ConfigError(fields["status"].line, f"status and listen are both {listen}; change one port")
    unlisted = "drop"
    if "unlisted_ports" in fields:
        unlisted = values.choice(fields["unlisted_ports"], "unlisted_ports", ("drop", "ignore"))
    tls = None
    if "tls" in fields and not values.is_off(fields["tls"]):
        tls = _read_tls(fields["tls"], directory)
    hosts = _read_hosts(fields["hosts"], has_tls=tls is not None)
    reader = NetworkReader(hosts, read_learning(fields, Learning()))
    networks = reader.read(fields["networks"])
    warnings = tuple(reader.warnings)
    return Config(listen, status, tls, unlisted == "drop", hosts, networks, warnings, "status" not in fields)


def parse_status_address(text: str) -> Endpoint:
    try:
        return values.endpoint(Node(1, text), "a status address", STATUS_PORT)
    except ConfigError as error:
        raise SttError(error.cause) from None


def _read_tls(node: Node, directory: Path) -> TlsFiles:
    paths = {}
    for name, value in node.fields("tls", ["private_key", "certificate", "ca_cert"]).items():
        text = value.text(name)
        if not text.isprintable():
            raise ConfigError(value.line, f"{name} must be a file name, not {quote(text)}")
        paths[name] = directory / text
    return TlsFiles(**paths)


def _read_hosts(section: Node, has_tls: bool) -> dict[str, Host]:
    hosts: dict[str, Host] = {}
    dpids, addresses, databases = Unique("dpid"), Unique("address"), Unique("ovsdb")
    for name, (line, node) in section.entries("hosts").items():
        what = f"host {values.name(line, name, 'host')}"
        fields = node.fields(what, ["address"], ["dpid", "ovsdb", "stt_port", "connects_from"])
        dpid, ovsdb, stt_port = None, None, "stt0"
        if "dpid" in fields:
            dpid = values.dpid(fields["dpid"])
            dpids.claim(dpid, what, fields["dpid"])
        if "ovsdb" in fields:
            ovsdb = values.ovsdb_remote(fields["ovsdb"])
            databases.claim(ovsdb, what, fields["ovsdb"])
            if ovsdb.startswith("ssl:") and not has_tls:
                raise ConfigError(fields["ovsdb"].line, "an `ssl:` database needs the certificates of `tls`")
        if "stt_port" in fields:
            stt_port = values.exact_port_name(fields["stt_port"], "stt_port")
        sources = fields["connects_from"].items() if "connects_from" in fields else []
        connects_from = tuple(values.plain_address(each, "connects_from") for each in sources)
        hosts[name] = Host(name, dpid, values.host_address(fields["address"]), stt_port, ovsdb, connects_from)
        addresses.claim(hosts[name].address, what, fields["address"])
    return hosts
