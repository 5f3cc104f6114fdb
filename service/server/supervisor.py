"""Keeps a server's worker process alive, and passes hints to and from it."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from kernelloop import settings
from kernelloop.errors import Unavailable

from ...sandbox.isolation.handle import is_readable
from ..app.changes import Changes
from ..records.common import DeviceState
from ..store import queue, workers
from ..store.db.database import Database

log = logging.getLogger(__name__)

_HUNG_SECONDS = 120.0
_DEVICES_SECONDS = 1.0
_SECRETS = (settings.TOKEN_VARIABLE, "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")


class Supervisor:
    pool = queue.SHARED_POOL

    def __init__(
        self, database: Database, changes: Changes, slots: int | None, ray: str | None, shared_models: Sequence[str]
    ) -> None:
        self.restarts = 0
        self._database, self._changes = database, changes
        self._flags = [f"--{name}={value}" for name, value in (("slots", slots), ("ray", ray)) if value is not None]
        self._flags += [f"--share-model={name}" for name in shared_models]
        self._link: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: str | None = None
        self._started, self._ending = threading.Event(), threading.Event()
        self._devices: list[DeviceState] = []
        self._devices_at = float("-inf")
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def start(self) -> None:
        """Returns once the worker has reported its devices."""
        self._thread.start()
        self._started.wait()
        if not self._thread.is_alive() or self._ending.is_set():
            raise Unavailable(self._failure or "The worker did not start. Its log is above.", "no_worker")
        self.devices()

    def devices(self) -> list[DeviceState]:
        """As last reported. While the worker restarts, attempts are still taken for the devices that it had."""
        if time.monotonic() - self._devices_at > _DEVICES_SECONDS:
            with self._database.read() as connection:
                self._devices = workers.shared_devices(connection) or self._devices
            self._devices_at = time.monotonic()
        return self._devices

    def wake(self) -> None:
        self._send(b"w")

    def drain(self) -> None:
        self._ending.set()
        self._send(b"d")

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        """What is still running goes back in the queue."""
        self._ending.set()
        if self._link is not None:
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
        if self._thread.is_alive():
            self._thread.join(20)
        if self._process is not None:
            self._process.kill()

    def _send(self, order: bytes) -> None:
        if self._link is not None:
            with contextlib.suppress(OSError):
                self._link.send(order, socket.MSG_DONTWAIT)

    def _supervise(self) -> None:
        pause = 0.0
        while not self._ending.wait(pause):
            began = time.monotonic()
            try:
                status = self._run_once()
            except OSError as error:
                status, self._failure = None, f"The worker cannot be started: {error}"
            if not self._started.is_set():
                self._ending.set()
            elif not self._ending.is_set():
                self.restarts += 1
                pause = 0.0 if time.monotonic() - began > 5 else min(2 * pause + 0.1, 5.0)
                log.error("The worker ended with status %s, and is started again. %s", status, self._failure or "")
        self._started.set()

    def _run_once(self) -> int:
        ours, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if name not in _SECRETS}
        environment[settings.DATABASE_VARIABLE] = self._database.url.render_as_string(hide_password=False)
        command = [sys.executable, "-P", "-m", f"{__package__}.worker_process", str(theirs.fileno()), *self._flags]
        with ours, theirs:
            # In a session of its own, so that Ctrl-C reaches the server alone.
            self._process = process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True
            )
            theirs.close()
            self._link, self._failure = ours, None
            self._listen(ours)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()
        return process.wait()

    def _listen(self, link: socket.socket) -> None:
        """Until the worker exits or hangs."""
        pending = b""
        with contextlib.suppress(OSError):
            while is_readable(link, _HUNG_SECONDS) and (received := link.recv(65536)):
                *lines, pending = (pending + received).split(b"\n")
                for line in map(bytes.decode, lines):
                    if line.startswith("!"):
                        self._failure = line[1:]
                    elif line:
                        self._changes.announce(line)
                    elif self._ending.is_set():
                        self._send(b"d")  # It may have started after the order was given.
                    else:
                        self._started.set()
