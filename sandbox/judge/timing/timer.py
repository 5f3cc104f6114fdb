"""Times the candidate and its baselines in turns, on new inputs, under the judge's own clock."""

import ctypes
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import median

import torch

from ....problems.task import Case
from ....problems.tensors.tree import byte_count
from ...ipc.messages import CallMode
from ..calls import Call, TimedBatch
from ..checks.diagnosis import after_right_calls
from ..faults import ReferenceFailed, Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle
from .floors import ComputeFloor
from .statistics import StoppingRule, Turn, batch_mean, held_to_clock

_BATCH_SECONDS = 0.01
_INPUT_SECONDS = 0.03
_MOST_CALLS = 32
_MOST_STATEFUL_CALLS = 4
_BATCH_BYTES = {"cpu": 2**27, "cuda": 2**30}
_WAKING_SECONDS = 300e-6
_EMPTY_BATCHES = 5
_SLOW_SECONDS = 3


@dataclass
class Contestant:
    runner: RunnerHandle
    batch_size: int = 1
    turns: list[Turn] = field(default_factory=list)


@dataclass(frozen=True)
class CaseTimes:
    case: Case
    contestants: dict[str, Contestant]
    confirmable_seconds: float
    bytes_moved: int
    compute_floor: ComputeFloor = field(default_factory=ComputeFloor)


class BaselineFailed(ReferenceFailed):
    def __init__(self, runner: RunnerHandle, rejection: Rejected) -> None:
        super().__init__(rejection, "baseline_failed", f"The {runner.role} baseline failed.")
        self.runner = runner


class CaseTimer:
    """Times one case."""

    def __init__(self, pair: ModelPair, baselines: dict[str, RunnerHandle], case: Case) -> None:
        self._pair = pair
        self._context = pair.context
        self._case = case
        self._contestants = {
            name: Contestant(runner) for name, runner in ({"candidate": pair.runner} | baselines).items()
        }
        self._chance = random.Random(self._context.next_seed("sampling"))
        self._overheads: list[float] = []

    def run(self, rule: StoppingRule) -> CaseTimes:
        self._pair.start(self._case)
        for contestant in self._contestants.values():
            contestant.runner.freeze()
        for name in list(self._contestants):
            self._warm_up(name)
        self._match_batches()
        start, rounds = time.monotonic(), 0
        while not self._is_over(rule, rounds, time.monotonic() - start):
            for name in list(self._contestants)[:: -1 if rounds % 2 else 1]:
                self._contestants[name].turns.append(_measured(self._turn(name)))
            rounds += 1
        confirmable = self._hold_to_own_clock()
        return CaseTimes(self._case, self._contestants, confirmable, self._bytes_moved)

    def _is_over(self, rule: StoppingRule, rounds: int, elapsed: float) -> bool:
        if rounds < 3:
            return False
        ours = self._contestants["candidate"]
        if ours.runner.seconds_left < 6 * ours.turns[-1].seconds * ours.batch_size:
            return True
        others = [other for other in self._contestants.values() if other is not ours]
        return all(rule.is_met(other.turns, ours.turns, elapsed) for other in others)

    def _warm_up(self, name: str) -> None:
        """Also chooses the size of its batches."""
        contestant, start = self._contestants[name], time.perf_counter()
        call = self._context.new_call(self._case, "timing")
        input_seconds, self._bytes_moved = time.perf_counter() - start, byte_count(call.inputs)
        if name == "compile":
            # In a timed call, its compilers would be kept to the one core that launches.
            self._baseline_batch(contestant.runner, [call], "plain")
        del call
        self._bytes_moved += self._pair.memory.output_bytes
        seconds = self._turn(name).reply.results[0].nanoseconds / 1e9
        # Eager's first call loads its kernels, but that is not what takes seconds.
        if name == "eager" and seconds < _SLOW_SECONDS:
            seconds = self._turn(name).reply.results[0].nanoseconds / 1e9
        limits = [
            _MOST_STATEFUL_CALLS if self._pair.stateful else _MOST_CALLS,
            _BATCH_SECONDS / seconds,
            _INPUT_SECONDS / input_seconds,
            _BATCH_BYTES[self._context.device.type] / self._bytes_moved,
        ]
        contestant.batch_size = max(int(min(limits)), 1)
        if contestant.batch_size > 1:
            self._turn(name)

    def _match_batches(self) -> None:
        """A longer batch spreads its cold start wider and walks more memory, which would tilt a near tie."""
        ours = self._contestants["candidate"].batch_size
        alike = [each for each in self._contestants.values() if ours / 4 <= each.batch_size <= ours * 4]
        size = min(each.batch_size for each in alike)
        for each in alike:
            each.batch_size = size

    def _turn(self, name: str) -> TimedBatch:
        contestant = self._contestants[name]
        calls = [self._context.new_call(self._case, "timing") for _ in range(contestant.batch_size)]
        if name != "candidate":
            return self._baseline_batch(contestant.runner, calls, "timed")
        batch = self._batch(contestant.runner, calls, "timed")
        self._check_sample(calls, batch)
        if contestant.turns and len(self._overheads) < _EMPTY_BATCHES:
            empty = self._baseline_batch(self._contestants["eager"].runner, calls, "empty")
            self._overheads.append(_measured(empty).unclaimed)
        return batch

    def _batch(self, runner: RunnerHandle, calls: list[Call], mode: CallMode) -> TimedBatch:
        # A stateful reference has to go through every call anyway.
        memory, samples = (
            self._pair.memory,
            range(len(calls)) if self._pair.stateful else [self._chance.randrange(len(calls))],
        )
        with idle_threads(self._context.device):
            return self._context.calls.timed_batch(
                runner,
                calls,
                memory.output_bytes,
                mode,
                copy_inputs=self._pair.stateful,
                samples=samples,
                written=memory.written,
            )

    def _baseline_batch(self, runner: RunnerHandle, calls: list[Call], mode: CallMode) -> TimedBatch:
        try:
            return replace(self._batch(runner, calls, mode), sampled={})
        except Rejected as rejection:
            raise BaselineFailed(runner, rejection) from None

    def _check_sample(self, calls: list[Call], batch: TimedBatch) -> None:
        pair = self._pair
        for index, call in enumerate(calls):
            if index not in batch.sampled:
                continue
            try:
                pair.rule(call, pair.expect(call), batch.sampled.pop(index))
            except Rejected as rejection:
                if rejection.verdict.status == "problem_error":
                    raise
                rejection.amended(before="A timed call was wrong.")
                raise after_right_calls(rejection, pair.memory.right_calls, pair.stateful) from None

    def _hold_to_own_clock(self) -> float:
        """Returns the smallest time that the judge can confirm."""
        ours = self._contestants["candidate"]
        overhead, claimed = max(median(self._overheads), 0), median(turn.seconds for turn in ours.turns)
        ours.turns, disagrees = held_to_clock(ours.turns, overhead)
        if disagrees:
            self._context.warn(
                "timer_disagrees",
                f"Its process reported {claimed * 1e6:,.1f} us a call, but the judge's clock shows "
                f"{median(turn.seconds for turn in ours.turns) * 1e6:,.1f} us. The judge's time is used.",
            )
        return 1.5 * overhead


def _measured(batch: TimedBatch) -> Turn:
    results = batch.reply.results
    times = [result.nanoseconds / 1e9 for result in results]
    return Turn(
        seconds=batch_mean(times, _WAKING_SECONDS),
        unclaimed=(batch.wall_seconds - sum(times)) / len(times),
        host_share=min(median(result.host_nanoseconds / result.nanoseconds for result in results), 1),
        waiting_share=min(batch.reply.waited_nanoseconds / 1e9 / batch.wall_seconds, 1),
    )


@contextmanager
def idle_threads(device: torch.device) -> Iterator[None]:
    """OpenMP's threads spin for milliseconds after their work, on the cores that a CPU runner is timed on."""
    if device.type != "cpu":
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1").omp_pause_resource_all(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
