"""The host's end of one process that runs a workload."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
        self._child, self.scratch, self._builds, self._cancel = child, scratch, builds, cancel
        self.seconds = 0.0
        """What the last answer took, by the host's clock."""
        self.descriptors: list[int] = []
        """Those that came with it. They are closed at the next request."""

    def ask(self, request: ToWorkload, patience: float, descriptors: Sequence[int] = (), *, runs: int = 1) -> Any:
        """Raises `WorkloadFailed`. `patience` is for each of at most so many `runs`, and builds do not count."""
        channel, built_before = self._child.channel, self._builds.seconds
        self._close_descriptors()
        try:
            self._set_turn(THAW)
            start = last_run = time.perf_counter()
            channel.send(request.to_wire(), descriptors, timeout=patience)
            while True:
                left = patience + self._builds.seconds - built_before - (time.perf_counter() - last_run)
                reply = await_message(channel, left, self._cancel)
                if "build" in reply:
                    channel.send(self._builds.answer(reply["build"], self._builds.folder), timeout=patience)
                elif "alive" not in reply:
                    break
                elif (runs := runs - 1) > 0:
                    last_run, built_before = time.perf_counter(), self._builds.seconds
            self.seconds, self.descriptors = time.perf_counter() - start, channel.take_descriptors()
            self._set_turn(FREEZE)
        except TimeoutError:
            self.close()
            raise WorkloadFailed(f"It gave no result in {patience:g} s. --timeout raises that.", "timeout") from None
        except (ChannelClosed, OSError):
            raise self._death() from None
        if "done" not in reply:
            raise WorkloadFailed(str(reply.get("failure"))[:4000])
        return reply["done"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_descriptors()
        self._child.stop()

    def _close_descriptors(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _set_turn(self, command: bytes) -> None:
        self._child.turns.sendall(command)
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
