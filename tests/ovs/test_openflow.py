"""Keeping flows on a bridge, with the test playing the bridge."""

import contextlib
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovs_stt.ovs.openflow import COOKIE, Connection, FlowEntry
from tests.support import PATIENCE

pytestmark = pytest.mark.unit

HELLO, ECHO_REQUEST, ECHO_REPLY, FLOW_REMOVED = 0, 2, 3, 11


def message(kind, body=b""):
    return struct.pack("!BBHI", 1, kind, 8 + len(body), 0) + body


def play_bridge(listener, deletions):
    """Reports a deletion just ahead of each of its first echo replies. Returns the number of echoes."""
    echoes = 0
    with listener.accept()[0] as connection, connection.makefile("rb") as stream:
        connection.sendall(message(HELLO))
        while header := stream.read(8):
            body = stream.read(int.from_bytes(header[2:4]) - 8)
            if header[1] == ECHO_REQUEST:
                echoes += bool(body)
                removal = message(FLOW_REMOVED, COOKIE.to_bytes(8)) if body and echoes <= deletions else b""
                connection.sendall(removal + message(ECHO_REPLY, body))
    return echoes


@pytest.mark.parametrize(("deletions", "rounds"), [(0, 1), (1, 2), (3, 3)])
def test_a_flow_that_is_deleted_as_it_is_added_is_added_again(tmp_path, deletions, rounds):
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(str(tmp_path / "br0.mgmt"))
        listener.listen()
        listener.settimeout(PATIENCE)
        echoes = pool.submit(play_bridge, listener, deletions)
        with contextlib.closing(Connection(tmp_path / "br0.mgmt")) as connection:
            connection.replace_flows([FlowEntry(1, b"")])
            if deletions == 3:
                # After three rounds it gives up for now, and calls for another try.
                assert select.select([connection], [], [], PATIENCE)[0]
            assert connection.needs_repair() == (deletions == 3)
        assert echoes.result() == rounds
