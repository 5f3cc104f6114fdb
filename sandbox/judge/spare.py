"""The next candidate's runner, started ahead: making a CUDA context takes longer than checking a small problem."""

from contextlib import suppress

import torch

from ..ipc.messages import Setting
from .faults import Rejected
from .runners import Peer, Worker


class Spare:
    """It starts after the timing, which it would disturb, and is ready before the device passes to another attempt."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._peer: Peer | None = None
        self._opening = False

    def start(self, setting: Setting) -> None:
        if self._peer is None and _has_room(setting):
            self._peer, self._opening = self._worker.open_runner("spare", setting), True

    def settle(self) -> None:
        """A spare that cannot start is no fault of this attempt. The next one starts a runner of its own."""
        if self._peer and self._opening:
            self._opening = False
            try:
                self._peer.receive()
                self._peer.freeze()
            except Rejected:
                self._peer.end()
                self._peer = None

    def take(self) -> Peer | None:
        peer, self._peer = self._peer, None
        if peer:
            self._worker.tell("promote")
            peer.role = "candidate"
        return peer


def _has_room(setting: Setting) -> bool:
    """A large problem needs the memory more, and gains little."""
    if setting.device != "cuda":
        return True
    with suppress(RuntimeError):
        free, total = torch.cuda.mem_get_info()
        return free > total // 2
    return False
