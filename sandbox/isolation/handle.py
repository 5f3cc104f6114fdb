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
        self._reader = threading.Thread(target=self._drain, args=(pipe,), daemon=True)
        self._reader.start()

    def _drain(self, pipe: int) -> None:
        while chunk := os.read(pipe, 1 << 16):
            self._total += len(chunk)
            room = self._half - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-self._half :]
        os.close(pipe)

    def text(self) -> str:
        self._reader.join(timeout=2)
        dropped = self._total - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace").replace("\0", "\ufffd")


class Confined:
    def __init__(self, control: socket.socket, output: CappedOutput) -> None:
        self._control = control
        self._output = output
        self._finished: Finished | None = None

    def has_ended(self, within: float = 0) -> bool:
        ended = select.poll()
        ended.register(self._control, select.POLLIN)
        return bool(ended.poll(within * 1000))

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
