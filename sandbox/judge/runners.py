"""How a judge talks to its worker, and to one runner."""

import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelloop.errors import InfraError

from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import (
    Alive,
    BuildWanted,
    EndRunner,
    Failure,
    Open,
    RunnerRole,
    StagedProblem,
    StartRunner,
    ToRunner,
    ToWorker,
)
from ..isolation.handle import Finished
from ..isolation.supervisor import FREEZE, THAW
from ..machine_faults import OUT_OF_MEMORY, Killed, code_of_words
from .access import POLL_SECONDS, DeviceAccess
from .faults import Rejected

Reply = TypeVar("Reply", bound=BaseModel)
_START_SECONDS = 120
_SIGNAL_HINTS = {
    signal.SIGSEGV: "It used an invalid address: check pointers and indices, and that host code reads no GPU memory.",
    signal.SIGFPE: "Look for an integer division by zero.",
    signal.SIGXFSZ: "It wrote too large a file.",
}


class WorkerChannel:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.can_count = True
        """Until Nsight Compute has been seen to fail here."""
        self._last_shown = 0.0
        self._runners: list[RunnerHandle] = []
        self.access = DeviceAccess(self.ask, lambda: [each for each in self._runners if each.alive and each.is_started])

    def ask(self, message: ToWorker) -> dict[str, Any]:
        self.tell(message)
        return self.channel.receive()

    def tell(self, message: ToWorker) -> None:
        self.channel.send(message.to_wire())

    def send_heartbeat(self) -> None:
        """Tells the worker that the judge is alive, since it gives up on a silent one.

        A verdict may call this thousands of times.
        """
        self.access.give_way()
        if (now := time.monotonic()) > self._last_shown + 1:
            self._last_shown = now
            self.tell(Alive())

    def open_runner(self, role: RunnerRole, staged: StagedProblem, seconds: float = _START_SECONDS) -> "RunnerHandle":
        """Returns at once. The runner's first reply says that it has the device and the problem."""
        self.ask(StartRunner(role=role))
        channel, turns = self.channel.take_descriptors()
        runner = RunnerHandle(self, role, Channel.from_descriptor(channel), socket.socket(fileno=turns), seconds)
        self._runners = [each for each in self._runners if each.alive] + [runner]
        runner.send(Open(staged=staged, role=role))
        return runner


class RunnerHandle:
    def __init__(
        self, worker: WorkerChannel, role: RunnerRole, channel: Channel, turns: socket.socket, seconds: float
    ) -> None:
        self.role: RunnerRole = role
        self._finished: Finished | None = None
        self._worker = worker
        self._channel = channel
        self._turns = turns
        self._frozen = self._is_asked = self.is_started = False
        self.built_for: dict[str, Any] | None = None
        """The `init` of the case for which it holds a model."""
        self.allow(seconds)

    @property
    def alive(self) -> bool:
        return self._finished is None

    def allow(self, seconds: float) -> None:
        """Sets how long, in all, the judge will wait for this runner from now on."""
        self._allowed = self.seconds_left = seconds

    def ask(self, request: ToRunner, descriptors: tuple[int, ...] = ()) -> Any:
        self.send(request, descriptors)
        return self.receive()

    def send(self, request: ToRunner, descriptors: tuple[int, ...] = ()) -> None:
        self.thaw()
        self._is_asked = True
        # `receive` then finds the runner gone or stuck, and says how.
        with suppress(ChannelClosed, TimeoutError):
            self._channel.send(request.to_wire(), descriptors, timeout=max(self.seconds_left, 0.1))

    def has_replied(self) -> bool:
        return self._channel.has_message()

    def receive(self, on_finished: Callable[[], None] = lambda: None) -> Any:
        """`on_finished` is for the message that comes in the middle of a burst."""
        while "build" in (reply := self._next_message()) or "finished" in reply:
            if "finished" in reply:
                on_finished()
                continue
            with self._worker.access.released():
                answer = self._worker.ask(BuildWanted(request=str(reply["build"])))
            self.thaw()
            with suppress(ChannelClosed, TimeoutError):
                self._channel.send(answer, timeout=10)
        self.is_started, self._is_asked = True, False
        if "done" in reply:
            return reply["done"]
        failure = self.parse(Failure, reply.get("failure"))
        diagnostics = failure.diagnostics
        raise Rejected(failure.status, failure.code, failure.message, diagnostics=diagnostics)

    def await_start(self) -> None:
        """Waits for the runner's first reply. No submitted code has run yet, so a failure is ours."""
        try:
            self.receive()
        except Rejected as rejection:
            code = OUT_OF_MEMORY if rejection.verdict.code == OUT_OF_MEMORY else None
            raise InfraError(f"A runner could not start. {rejection.verdict.feedback}", code) from None

    def parse(self, kind: type[Reply], reply: object) -> Reply:
        try:
            return kind.model_validate(reply)
        except ValidationError:
            raise self.garbled() from None

    def garbled(self) -> Rejected:
        return Rejected("runtime_error", "garbled_reply", "The candidate's process sent a reply that makes no sense.")

    def freeze(self) -> None:
        """Stops the runner's process outside its turn, so that its threads cannot slow another down."""
        self._signal(frozen=True)

    def thaw(self) -> None:
        self._signal(frozen=False)

    def resume(self) -> None:
        if self._is_asked:
            self.thaw()

    def end(self, *, gently: bool = False) -> Finished:
        if self._finished is None:
            self._channel.close()
            self._finished = Finished(**self._worker.ask(EndRunner(role=self.role, grace=15 if gently else 0)))
            self._turns.close()
        return self._finished

    def _signal(self, *, frozen: bool) -> None:
        if frozen != self._frozen:
            self._frozen = frozen
            with suppress(OSError):
                self._turns.send(FREEZE if frozen else THAW, socket.MSG_NOSIGNAL)
                self._turns.recv(1)

    def _next_message(self) -> dict[str, Any]:
        access = self._worker.access
        self.thaw()
        start = time.monotonic()
        try:
            while access.is_shared and self.seconds_left > 0 and not self._channel.has_message(POLL_SECONDS):
                self.seconds_left -= time.monotonic() - start
                access.give_way(runner_is_busy=self.is_started)
                start = time.monotonic()
            return self._channel.receive(timeout=max(self.seconds_left, 0))
        except TimeoutError:
            self.end()
            advice = "Look for a loop that never ends or a barrier that not every thread reaches, or raise --timeout."
            raise Rejected("timeout", "timeout", f"It did not finish within {self._allowed:g} s. {advice}") from None
        except ChannelClosed:
            raise ended_early(self.end()) from None
        finally:
            self.seconds_left -= time.monotonic() - start


def ended_early(finished: Finished) -> Rejected | Killed:
    last_words = "\n".join(line[:300] for line in finished.output.strip().splitlines()[-5:])
    said = f"\nIts last output:\n{last_words}" if last_words else ""
    if finished.limit:
        return Rejected("runtime_error", "resource_limit", f"It was stopped for using more than {finished.limit}.")
    if finished.was_killed or finished.returncode is None:
        return Killed("A runner was killed from outside, by a signal or for want of memory.")
    if finished.returncode == -signal.SIGSYS:
        message = "It sent itself a signal that ends a process, such as SIGTERM or SIGKILL."
        return Rejected("runtime_error", "crash", message + said)
    if finished.returncode >= 0:
        message = f"Its process exited with status {finished.returncode} before it returned an output."
        return Rejected("runtime_error", code_of_words(last_words) or "early_exit", message + said)
    number = -finished.returncode
    name = signal.Signals(number).name if number < signal.SIGRTMIN else f"signal {number}"
    hint = _SIGNAL_HINTS.get(number, "")  # pyright: ignore
    return Rejected(
        "runtime_error", code_of_words(last_words) or "crash", f"It crashed with {name}. {hint}".strip() + said
    )
