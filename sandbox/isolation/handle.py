"""The worker's end of a confined process."""

import json
import os
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..machine_faults import OUTSIDE_SIGNALS

_LARGEST_PIPE = 2**20


@dataclass(frozen=True)
class Finished:
    returncode: int | None
    """Negative for a signal. None if the supervisor itself was killed."""
    output: str
    timed_out: bool = False
    limit: str | None = None
    """The limit that it was killed for passing."""
    met_full_disk: bool = False

    @property
    def was_killed(self) -> bool:
        """From outside. Ask only of one that ended before it was stopped."""
        return self.limit is None and (self.returncode is None or -self.returncode in OUTSIDE_SIGNALS)


class CappedOutput:
    """Drains a pipe, and keeps the start and the end of what came through it."""

    def __init__(self, pipe: int, cap: int) -> None:
        self._half = cap // 2
        self._head = self._tail = b""
        self._total = 0
        self._pipe, self._is_open, self._reading = pipe, True, threading.Lock()
        self._reader = threading.Thread(target=self._drain, daemon=True)
        self._reader.start()

    def text(self) -> str:
        """Once the writers have ended."""
        self._reader.join(timeout=2)
        return self.so_far()

    def so_far(self) -> str:
        with self._reading:
            self._read()
            dropped = self._total - len(self._head) - len(self._tail)
            gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
            return (self._head + gap + self._tail).decode(errors="replace").replace("\0", "\ufffd")

    def _drain(self) -> None:
        while self._is_open:
            is_readable(self._pipe, None)
            with self._reading:
                self._read()
        os.close(self._pipe)

    def _read(self) -> None:
        if not (self._is_open and is_readable(self._pipe, 0)):
            return
        chunk = os.read(self._pipe, _LARGEST_PIPE)
        self._is_open = bool(chunk)
        self._total += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._half :]


class Confined:
    def __init__(self, control: socket.socket, output: CappedOutput) -> None:
        self._control = control
        self._output = output
        self._finished: Finished | None = None

    def has_ended(self, within: float = 0) -> bool:
        return is_readable(self._control, within)

    def output_so_far(self) -> str:
        return self._output.so_far()

    def stop(self, grace: float = 0) -> Finished:
        """After `grace` seconds, kill whatever is left, and wait until all of it is gone."""
        if self._finished is None:
            self.has_ended(grace)
            report: dict[str, Any] = {"returncode": None}
            with self._control, suppress(OSError, ValueError):
                with suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)
                self._control.settimeout(60)
                report = json.loads(self._control.recv(4096))
            self._finished = Finished(**report, output=self._output.text())
        return self._finished


def is_readable(source: int | socket.socket, within: float | None) -> bool:
    """Waits that many seconds for data or the end, or with None for as long as it takes."""
    watch = select.poll()
    watch.register(source, select.POLLIN)
    return bool(watch.poll(within and within * 1000))
