"""The worker's side of `launch.py`. One serves the whole process: it starts on first use, and again if it has gone."""

import atexit
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from .policy import clean_env


class Launcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def hand_over(self, descriptors: Sequence[int]) -> None:
        """Passes a command's descriptors to the launcher.

        If it dies before it takes them, they close, as they do when a supervisor is killed.
        """
        with self._lock:
            try:
                self._send(descriptors)
            except ConnectionError:
                self._stop()
                self._send(descriptors)

    def stop(self) -> None:
        """Ends the launcher. Commands that were handed over keep running."""
        with self._lock:
            self._stop()

    def _send(self, descriptors: Sequence[int]) -> None:
        self._running = self._running or _start()
        socket.send_fds(self._running[1], [b"."], descriptors, socket.MSG_NOSIGNAL)

    def _stop(self) -> None:
        if self._running:
            (process, ours), self._running = self._running, None
            # Closing is not enough: a fork of this process may hold the socket too.
            with ours, suppress(OSError):
                ours.shutdown(socket.SHUT_WR)
            process.wait()


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.launch", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env=clean_env(),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, ours


LAUNCHER = Launcher()
atexit.register(LAUNCHER.stop)
