"""The host's end of one process that runs a workload."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from kernelloop.errors import ProblemError

from ...sandbox.host.builds import AttemptBuilds
from ...sandbox.host.fork_server import Child
from ...sandbox.host.judges import await_message
from ...sandbox.ipc.channel import ChannelClosed
from ...sandbox.isolation.supervisor import FREEZE, THAW
from ...sandbox.machine_faults import Killed
from ..workload.messages import ToWorkload


class WorkloadFailed(ProblemError):
    """Whether that is the workload's fault or a kernel's depends on what the process was running."""

    code = "workload_failed"


class WorkloadProcess:
    """It is frozen whenever it has nothing to answer, so that it cannot slow another."""

    def __init__(self, child: Child, scratch: Path, builds: AttemptBuilds, cancel: threading.Event) -> None:
        self._child, self.scratch, self.builds, self.cancel = child, scratch, builds, cancel
        self._turn, self._is_asked = threading.Lock(), False
        self._paused_at: float | None = None
        self._paused_seconds = 0.0
        self.startup_seconds = 0.0
        """What it says that `build` and `accelerate` took."""
        self.seconds = 0.0
        """What the last answer took, by the host's clock."""
        self.descriptors: list[int] = []
        """Those that came with it. They are closed at the next request."""

    def ask(self, request: ToWorkload, patience: float, descriptors: Sequence[int] = (), *, runs: int = 1) -> Any:
        """Raises `WorkloadFailed`. `patience` is for each of at most so many `runs`. Builds and pauses do not count."""
        channel = self._child.channel
        self._close_descriptors()
        try:
            self._set_asked(True)
            start, last_run = time.perf_counter(), self._own_clock()
            channel.send(request.to_wire(), descriptors, timeout=patience)
            while True:
                reply = self._next_message(last_run + patience)
                if "build" in reply:
                    channel.send(self.builds.answer(reply["build"], self.builds.folder), timeout=patience)
                elif "alive" not in reply:
                    break
                elif (runs := runs - 1) > 0:
                    last_run = self._own_clock()
            self.seconds, self.descriptors = time.perf_counter() - start, channel.take_descriptors()
            self._set_asked(False)
        except TimeoutError:
            self.close()
            raise WorkloadFailed(f"It gave no result in {patience:g} s. --timeout raises that.", "timeout") from None
        except (ChannelClosed, OSError):
            raise self._death() from None
        if "done" not in reply:
            raise WorkloadFailed(str(reply.get("failure"))[:4000])
        return reply["done"]

    def pause(self) -> None:
        """From another thread than the one that asks."""
        with self._turn, suppress(ChannelClosed, OSError):
            self._paused_at = self._paused_at or time.perf_counter()
            self._set_turn()

    def resume(self) -> None:
        with self._turn, suppress(ChannelClosed, OSError):
            self._paused_seconds += time.perf_counter() - (self._paused_at or time.perf_counter())
            self._paused_at = None
            self._set_turn()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_descriptors()
        with self._turn:
            self._child.stop()

    def _own_clock(self) -> float:
        with self._turn:
            return (self._paused_at or time.perf_counter()) - self._paused_seconds - self.builds.seconds

    def _next_message(self, deadline: float) -> dict[str, Any]:
        while True:
            with suppress(TimeoutError):
                return await_message(self._child.channel, max(deadline - self._own_clock(), 0), self.cancel)
            if self._own_clock() >= deadline:
                raise TimeoutError

    def _close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _set_asked(self, is_asked: bool) -> None:
        with self._turn:
            self._is_asked = is_asked
            self._set_turn()

    def _set_turn(self) -> None:
        self._child.turns.sendall(THAW if self._is_asked and self._paused_at is None else FREEZE)
        if not self._child.turns.recv(1):
            raise ChannelClosed

    def _death(self) -> Exception:
        has_ended = self._child.process.has_ended(within=2)
        finished = self._child.stop()
        if has_ended and finished.was_killed:
            return Killed("The workload's process was killed from outside.")
        cause = f"took more than {finished.limit}" if finished.limit else f"ended with status {finished.returncode}"
        return WorkloadFailed("\n".join([f"Its process {cause}.", *finished.output.splitlines()[-8:]]))


@contextmanager
def closed_on_failure(process: WorkloadProcess) -> Iterator[None]:
    try:
        yield
    except BaseException:
        process.close()
        raise
