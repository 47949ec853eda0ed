"""Holds the switch's connection and the engine's listening sockets, and hands the former to the next daemon.

Run as a script, with nothing but the standard library, so that it is small and outlives an upgrade of the
package. Standard input leads to the daemon. Once that has gone, a child process serves the switch: see
standby.py. The keeper ends when the switch hangs up, or a daemon takes over.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time

HANDOVER = b"ovs-stt connections, format 1"
# The daemon's messages, each with descriptors: the saved plan; some listening sockets; the last of those.
PLAN, MORE_SOCKETS, LAST_SOCKETS = b"p", b"m", b"l"
MAX_DESCRIPTORS = 250

# In seconds. A daemon that merely restarts is back sooner, and the switch then rereads its database once.
_STANDBY_AFTER = 2.0
_STANDBY_STOPS_WITHIN = 3.0


def lead_to_database(relay: str, database: str) -> None:
    """Replaces the relay's socket by a link to the database's, in the same folder."""
    temporary = f"{relay}.{os.getpid()}"
    with contextlib.suppress(OSError):
        os.symlink(os.path.basename(database), temporary)
        os.replace(temporary, relay)


def _is_stale(path: str) -> bool:
    """True for a socket that a killed process has left."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
            # This name fits a socket address, however deep the folder lies.
            probe.connect(f"/proc/self/fd/{folder}/{os.path.basename(path)}")
    except ConnectionRefusedError:
        return not os.path.islink(path)
    finally:
        os.close(folder)
    return False


class _Keeper:
    def __init__(
        self, relay_path: str, database_path: str, listener: int, switch: int, database: int
    ) -> None:
        self._paths = relay_path, database_path
        self._listener, self._database = socket.socket(fileno=listener), socket.socket(fileno=database)
        self._switch = switch
        self._daemon = socket.socket(fileno=sys.stdin.fileno())
        self._plan: list[int] = []
        self._sockets: list[int] = []
        self._next_sockets: list[int] = []
        self._standby: subprocess.Popen[bytes] | None = None
        # When to start the standby. None while the daemon lives.
        self._standby_due: float | None = None
        self._poller = select.poll()
        self._poller.register(self._daemon, select.POLLIN)
        self._poller.register(self._listener, select.POLLIN)
        self._poller.register(switch, select.POLLRDHUP)

    def run(self) -> None:
        while self._switch not in (ready := dict(self._poller.poll(self._pause_ms()))):
            if self._daemon.fileno() in ready:
                self._hear_daemon()
            elif ready:
                if self._hand_over():
                    return
            else:
                self._stand_in()

    def _pause_ms(self) -> int | None:
        """Short at first: a killed daemon's socket may close a moment after our connection with it."""
        if self._standby_due is None:
            return None
        return 20 if time.monotonic() <= self._standby_due + 0.1 else 1000

    def _hear_daemon(self) -> None:
        kind, descriptors, _, _ = socket.recv_fds(self._daemon, 1, MAX_DESCRIPTORS)
        outdated: list[int] = []
        if kind == PLAN:
            outdated, self._plan = self._plan, descriptors
        elif kind == MORE_SOCKETS:
            self._next_sockets += descriptors
        elif kind == LAST_SOCKETS:
            outdated, self._sockets, self._next_sockets = self._sockets, self._next_sockets + descriptors, []
        else:
            self._poller.unregister(self._daemon)
            self._standby_due = time.monotonic() + _STANDBY_AFTER
        for descriptor in outdated:
            os.close(descriptor)

    def _stand_in(self) -> None:
        with contextlib.suppress(OSError):
            if _is_stale(self._paths[0]):
                lead_to_database(*self._paths)
        if self._standby and self._standby.poll() is not None:
            self._standby, self._standby_due = None, time.monotonic() + _STANDBY_AFTER
        if not self._standby and self._standby_due and time.monotonic() > self._standby_due and self._plan:
            descriptors = self._switch, *self._plan
            rundir = os.path.dirname(self._paths[0])
            with contextlib.suppress(OSError):
                # This frees the database's lock.
                self._database.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(OSError):
                self._standby = subprocess.Popen(
                    [sys.executable, "-P", "-m", "ovs_stt.relay.standby", rundir, *map(str, descriptors)],
                    stdin=subprocess.PIPE,
                    pass_fds=descriptors,
                )

    def _hand_over(self) -> bool:
        """False if the client did not take the descriptors."""
        try:
            with self._listener.accept()[0] as daemon:
                self._stop_standby()
                socket.send_fds(daemon, [HANDOVER], [self._switch, self._database.fileno(), *self._plan])
                # Closing a socket with unread data resets the connection.
                return daemon.recv(1) == b""
        except OSError:
            return False

    def _stop_standby(self) -> None:
        if self._standby:
            self._standby.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._standby.wait(_STANDBY_STOPS_WITHIN)
            self._standby.kill()
            self._standby.wait()


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _Keeper(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])).run()
