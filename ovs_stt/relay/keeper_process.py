"""Holds the switch's and the database's connections open, and hands them to the next daemon.

Run as a script, with nothing but the standard library, so that it outlives an upgrade of the package.
It ends when either connection does.
"""

import contextlib
import select
import signal
import socket
import sys

HANDOVER = b"ovs-stt connections, format 1"


def main(listening: int, *connections: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    listener = socket.socket(fileno=listening)
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    for connection in connections:
        poller.register(connection, select.POLLRDHUP)
    while poller.poll() == [(listening, select.POLLIN)]:
        with contextlib.suppress(OSError), listener.accept()[0] as daemon:
            socket.send_fds(daemon, [HANDOVER], connections)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
