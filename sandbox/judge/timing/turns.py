"""One contestant's turn: a burst of calls, less what a burst costs without a model."""

import random
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ..faults import ReferenceFailed, Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle
from .bursts import Burst, BurstClock, BurstPlan, BurstTimes
from .statistics import TimedTurn
from .supply import CallSupply

_EMPTY_BURSTS, _NEW_EMPTY_BURSTS, _SLOW_EMPTY_SECONDS = 5, 2, 0.01
_BUSY_EMPTY_BURSTS, _BUSY_EMPTY_SECONDS = 16, 0.4
_JITTER_SECONDS = 0.0005
"""On a quiet machine, the judge's clock and the runner's differ by less than this over a burst."""
_MOST_KNOWN_WAITING = 0.98
_MOST_OUTER_TO_INNER = 8
_CALLS_FOR_EACH_SAMPLE, _MOST_SAMPLES = 32, 2


@dataclass
class Contestant:
    runner: RunnerHandle
    copy_outputs: bool
    call_seconds: float = 0.0
    """About how long a call takes. Its bursts are sized by this."""
    burst_size: int = 1
    turns: list[TimedTurn] = field(default_factory=list)
    """Call by call."""
    paces: list[float] = field(default_factory=list)
    """For each of those, what a call counts for in sizing a burst."""
    device_turns: list[TimedTurn] = field(default_factory=list)
    device_burst_size: int = 0
    host_seconds: list[float] = field(default_factory=list)
    """To make one call, without waiting for the device."""

    def calls_in_burst(self, gated: bool) -> int:
        return self.device_burst_size if gated else self.burst_size


@dataclass(frozen=True)
class Overhead:
    """What a burst costs without a model."""

    inner: float
    outer: float
    queueing: float
    unstalled: float
    was_shared: bool

    @classmethod
    def of(cls, bursts: Sequence[BurstTimes]) -> "Overhead":
        return cls(
            min(x.inner for x in bursts),
            sorted(x.outer for x in bursts)[len(bursts) // 4],
            min(x.queueing for x in bursts),
            min(x.unstalled for x in bursts),
            any(x.was_shared for x in bursts),
        )


class EmptyBursts(defaultdict[tuple[int, bool], deque[BurstTimes]]):
    """The latest few bursts without a model, for one case, by size and by whether they were gated."""

    def __init__(self) -> None:
        super().__init__(partial(deque, maxlen=_EMPTY_BURSTS))


class BaselineFailed(ReferenceFailed):
    def __init__(self, runner: RunnerHandle, rejection: Rejected) -> None:
        super().__init__(rejection, "baseline_failed", f"The {runner.role} baseline failed.")
        self.runner = runner


class Turns:
    """Runs and times each runner's bursts.

    Only the candidate needs new inputs: a baseline gets those that it has had.
    """

    def __init__(
        self,
        pair: ModelPair,
        clock: BurstClock,
        baselines: dict[str, RunnerHandle],
        supply: CallSupply,
        empty_bursts: EmptyBursts,
    ) -> None:
        self._pair, self._clock, self._supply, self._empty_bursts = pair, clock, supply, empty_bursts
        self.ours = Contestant(pair.runner, pair.reuses_outputs)
        self.contestants = {"candidate": self.ours}
        self.contestants |= {
            name: Contestant(runner, pair.reference_reuses_outputs) for name, runner in baselines.items()
        }
        self._chance = random.Random(pair.context.next_seed("sampling"))
        self._overheads: dict[tuple[int, bool], Overhead] = {}
        self._spent: dict[int, Burst] = {}
        self._is_busy = False

    @property
    def gate_refusal(self) -> str | None:
        return self._clock.gate_refusal

    @property
    def has_uniform_inputs(self) -> bool:
        return all(burst.layout.is_uniform for burst in self._spent.values())

    def take(self, contestant: Contestant, *, gated: bool, as_ours: bool = False) -> TimedTurn:
        size = contestant.calls_in_burst(gated)
        times = self.burst(contestant, size, BurstPlan(gated=gated), as_ours=as_ours)
        overhead = self.overhead(size, gated)
        inner = max(times.inner - overhead.inner, 0.1 * overhead.inner)
        if not gated:
            contestant.paces.append(max(times.inner, times.outer / _MOST_OUTER_TO_INNER) / size)
        elif times.stalled_after is None:
            contestant.host_seconds.append(max(times.queueing - overhead.queueing, 0) / size)
        if times.stalled_after is not None or times.was_shared or overhead.was_shared:
            waiting = 1.0
        else:
            waiting = 0.0 if gated else min(self._lost(times, overhead, inner) / inner, _MOST_KNOWN_WAITING)
        return TimedTurn(inner / size, (times.outer - overhead.outer - inner) / size, waiting)

    def _lost(self, times: BurstTimes, overhead: Overhead, inner: float) -> float:
        """How much of a burst's `inner` time went to other processes."""
        if self._pair.context.device.type == "cuda":
            # This wait is that of the whole turn. A long one may all have been among the calls.
            return times.waited * (inner / times.outer if times.waited <= 0.1 * times.outer else 1)
        # The judge and the runner's supervisor wait for cores too, and the runner does not count that.
        lost = max(inner - (times.unstalled - overhead.unstalled), 0)
        return lost if lost > _JITTER_SECONDS else min(lost, times.waited)

    def expect_stalls(self) -> None:
        """From now on, measures the overhead as the least of many bursts.

        A stall in it would be taken off every turn.
        """
        self._is_busy = True
        self._overheads.clear()
        self._empty_bursts.clear()

    def overhead(self, size: int, gated: bool) -> Overhead:
        """Measures an empty burst of this size.

        Nothing is kept that was measured beside another's kernel, since a candidate could leave one running.
        """
        if known := self._overheads.get((size, gated)):
            return known
        quiet, plan = self._empty_bursts[size, gated], BurstPlan(gated=gated, empty=True)
        made: list[BurstTimes] = []
        while not self._are_enough(made, quiet):
            if (times := self.burst(self.contestants["eager"], size, plan)).was_shared:
                return Overhead.of(quiet or [times])
            made.append(times)
            quiet.append(times)
        if self._is_busy or len(made) > _EMPTY_BURSTS:
            quiet.clear()
            found = replace(Overhead.of(made), outer=min(each.outer for each in made))
        else:
            found = Overhead.of(quiet)
        return self._overheads.setdefault((size, gated), found)

    def _are_enough(self, made: list[BurstTimes], latest: Sequence[BurstTimes]) -> bool:
        if len(made) < _NEW_EMPTY_BURSTS:
            return False
        on_cpu = self._pair.context.device.type == "cpu"
        if self._is_busy or (on_cpu and all(each.inner - each.unstalled > 2 * _JITTER_SECONDS for each in latest)):
            return len(made) >= _BUSY_EMPTY_BURSTS or sum(each.outer for each in made) > _BUSY_EMPTY_SECONDS
        return len(latest) == _EMPTY_BURSTS or made[-1].outer >= _SLOW_EMPTY_SECONDS

    def burst(self, contestant: Contestant, size: int, plan: BurstPlan, *, as_ours: bool = False) -> BurstTimes:
        """With `as_ours`, or in an empty one, a baseline's results are collected like the candidate's."""
        self._pair.context.worker.send_heartbeat()
        # A stateful reference has to go through every call anyway.
        count = size if self._pair.stateful else min(-(-size // _CALLS_FOR_EACH_SAMPLE), _MOST_SAMPLES)
        samples = self._chance.sample(range(size), count) if plan.empty or as_ours or contestant is self.ours else []
        plan = replace(
            plan, copy_outputs=contestant.copy_outputs, samples=samples, call_seconds=contestant.call_seconds
        )
        if contestant is self.ours:
            self._spent = {}
            self._spent = {size: (burst := self._supply.take(size))}
            times = self._clock.run(contestant.runner, burst, plan)
            for index in sorted(times.sampled):
                self._supply.check(burst.call(index), times.sampled.pop(index))
            return times
        if size not in self._spent:
            spent = next(iter(self._spent.values()))
            self._spent[size] = Burst.joining([spent] * -(-size // len(spent)))[:size]
        try:
            return replace(self._clock.run(contestant.runner, self._spent[size], plan), sampled={})
        except Rejected as rejection:
            raise BaselineFailed(contestant.runner, rejection) from None
