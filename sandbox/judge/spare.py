"""The next candidate's runner, started ahead: making a CUDA context takes longer than checking a small problem."""

from contextlib import suppress

import torch

from ..ipc.messages import PromoteSpare, StagedProblem
from .faults import Rejected
from .runners import RunnerHandle, WorkerChannel


class Spare:
    """A runner that holds no code yet. It starts after one attempt's timing, and is ready before the next attempt."""

    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._runner: RunnerHandle | None = None
        self._opening = False

    def start(self, staged: StagedProblem) -> None:
        if self._runner is None and _has_room(staged):
            self._runner, self._opening = self._worker.open_runner("spare", staged), True

    def settle(self) -> None:
        """Waits until the spare has started, and freezes it.

        If it cannot start, the next attempt starts a runner of its own.
        """
        if self._runner and self._opening:
            self._opening = False
            try:
                self._runner.receive()
                self._runner.freeze()
            except Rejected:
                self._runner.end()
                self._runner = None

    def take(self) -> RunnerHandle | None:
        runner, self._runner = self._runner, None
        if runner:
            self._worker.ask(PromoteSpare())
            runner.role = "candidate"
        return runner


def _has_room(staged: StagedProblem) -> bool:
    """Whether half of the GPU's memory is free.

    A large problem needs the memory more, and gains little from a spare.
    """
    if staged.device != "cuda":
        return True
    with suppress(RuntimeError):
        free, total = torch.cuda.mem_get_info()
        return free > total // 2
    return False
