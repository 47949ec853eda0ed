"""`ovs-stt link`: STT devices without Open vSwitch. The daemon reads the words, as it does for ovs-appctl."""

from __future__ import annotations

import argparse
from typing import Final

from ovs_stt.daemon.client import call
from ovs_stt.ovs.rundir import find_rundir

_ADD_USAGE: Final = """\
ovs-stt link add NAME remote IP key N [OPTION...]
       ovs-stt link add NAME external [OPTION...]"""

_KEYWORDS: Final = """\
keywords, in any order:
  remote IP           the peer's IPv4 or IPv6 address
  key N               up to 64 bits, the same at both ends
  external            take the peer and the key from each packet's tunnel metadata
  local IP            send from this address, and receive only on it
  dstport P           the TCP port, the same at both ends (default: 7471)
  ttl T|inherit       the outer TTL (default: 64)
  tos T|inherit       the outer TOS byte (default: 0)
  local_bypass [true|false]
                      skip encapsulation when the peer is this host"""


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    add = actions.add_parser(
        "add",
        help="add an Ethernet device that is one end of a tunnel",
        usage=_ADD_USAGE,
        epilog=_KEYWORDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add.add_argument("name", metavar="NAME", help="the new device's name")
    add.add_argument("link_words", nargs="*", default=[], metavar="KEYWORD", help="see below")
    add.set_defaults(control_command="stt/link-add")

    delete = actions.add_parser("del", aliases=["delete"], help="delete such a device")
    delete.add_argument("port", metavar="NAME", help="the device's name")
    delete.set_defaults(control_command="stt/link-del")


def run(args: argparse.Namespace) -> int:
    arguments = [args.port] if "port" in args else [args.name, *args.link_words]
    call(find_rundir(), args.control_command, *arguments)
    return 0
