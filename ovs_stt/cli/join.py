"""`ovs-stt join`: hands a bridge of this host to the controller."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from ovs_stt.errors import SttError
from ovs_stt.install.join import Certificates, Membership, Target, join, wait_for_controller
from ovs_stt.ovs.rundir import find_rundir


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "controllers",
        nargs="+",
        metavar="ADDRESS",
        help="each controller's IP address, with :PORT unless that is 6653",
    )
    parser.add_argument("--bridge", default="br0", help="the tenants' bridge, made if missing (default: br0)")
    parser.add_argument(
        "--datapath",
        choices=("system", "netdev"),
        help="of a new bridge (default: the kernel's, unless it is missing or other bridges do not use it)",
    )
    parser.add_argument("--stt-port", default="stt0", metavar="NAME", help="as in the file (default: stt0)")
    parser.add_argument("--dpid", type=_dpid, help="the host's `dpid`, if the file gives it one")
    tls = parser.add_argument_group("TLS", "Give all three. They become those of the whole switch.")
    tls.add_argument("--private-key", type=Path, metavar="FILE", help="this host's")
    tls.add_argument("--certificate", type=Path, metavar="FILE", help="this host's")
    tls.add_argument("--ca-cert", type=Path, metavar="FILE", help="of the CA that signed the controller's")
    waiting = parser.add_mutually_exclusive_group()
    waiting.add_argument(
        "--timeout", type=_seconds, default=15, metavar="SECONDS", help="to wait for an answer (default: 15)"
    )
    waiting.add_argument("--no-wait", action="store_true", help="do not wait for the controller's answer")


def _dpid(text: str) -> int:
    from ovs_stt_controller.config import ConfigError, values
    from ovs_stt_controller.config.document import Node

    try:
        return values.dpid(Node(1, text))
    except ConfigError as error:
        raise argparse.ArgumentTypeError(error.cause) from None


def _seconds(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"give a whole number of seconds from 1 up, not {text!r}")
    return int(text)


def run(args: argparse.Namespace) -> int:
    files = (args.private_key, args.certificate, args.ca_cert)
    if any(files) and not all(files):
        raise SttError("TLS needs all of --private-key, --certificate and --ca-cert")
    certificates = Certificates(*(path.absolute() for path in files)) if all(files) else None
    words = [word for text in args.controllers for word in text.split(",") if word] or args.controllers
    targets = tuple(dict.fromkeys(Target.parse(word, has_tls=bool(certificates)) for word in words))
    membership = Membership(targets, args.bridge, args.stt_port, args.datapath, args.dpid, certificates)
    rundir = find_rundir()
    had_flows = join(rundir, membership, print)
    if not args.no_wait:
        wait_for_controller(rundir, membership, had_flows, args.timeout, print)
    return 0
