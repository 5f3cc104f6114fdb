"""Times the candidate and its baselines in turns: first call by call, and then on the device alone."""

import random
import time
from dataclasses import dataclass, field, replace
from statistics import median

from ....problems.task import Case
from ....problems.tensors.tree import byte_count
from ..faults import ReferenceFailed, Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle
from .bursts import Burst, BurstClock, BurstPlan, BurstTimes
from .floors import Floors
from .statistics import StoppingRule, TimedTurn, held_to_clock, typical_seconds
from .supply import CallSupply

_BURST_SECONDS = {"cpu": 0.014, "cuda": 0.005}
_DRAWING_SECONDS = 0.04
_MOST_CALLS, _MOST_STATEFUL_CALLS = 256, 16
_CPU_BURST_BYTES, _GPU_BURST_SHARE = 2**27, 1 / 30
_EMPTY_BURSTS, _SLOW_EMPTY_SECONDS = 5, 0.01
_CONTROL_BURSTS = 3
_SLOW_SECONDS = 3
_MOST_OUTER_TO_INNER = 8
_CALLS_FOR_EACH_SAMPLE, _MOST_SAMPLES = 32, 2
_CANNOT_QUEUE = "waits for the GPU, as .item(), a copy to the host and cudaMalloc do, or makes 1,000 launches a call"
_LEAST_DOUBT_SECONDS = {"cpu": 40e-6, "cuda": 170e-6}
"""On a GPU, changing over between two processes takes a varying time."""
_DOUBT_BY_HOST_WORK = {"none": 0.03, "little": 0.1, "much": 0.25}
"""What a burst costs without a model differs between two honest processes, by more the more of it the host does."""
_LAUNCH_BOUND_SECONDS = 200e-6


@dataclass
class Contestant:
    runner: RunnerHandle
    copy_outputs: bool
    burst_size: int = 1
    turns: list[TimedTurn] = field(default_factory=list)
    """Call by call."""
    device_turns: list[TimedTurn] = field(default_factory=list)
    device_burst_size: int = 0
    host_seconds: list[float] = field(default_factory=list)
    """To make one call, without waiting for the device."""

    def calls_in_burst(self, gated: bool) -> int:
        return self.device_burst_size if gated else self.burst_size


@dataclass(frozen=True)
class CaseTimes:
    case: Case
    contestants: dict[str, Contestant]
    confirmable_seconds: float
    floors: Floors = field(default_factory=Floors)


@dataclass(frozen=True)
class _Overhead:
    """Of a burst without a model."""

    inner: float
    outer: float
    queueing: float


class BaselineFailed(ReferenceFailed):
    def __init__(self, runner: RunnerHandle, rejection: Rejected) -> None:
        super().__init__(rejection, "baseline_failed", f"The {runner.role} baseline failed.")
        self.runner = runner


class CaseTimer:
    """Times one case. Only the candidate needs new inputs: a baseline gets those that the candidate has had."""

    def __init__(
        self, pair: ModelPair, clock: BurstClock, baselines: dict[str, RunnerHandle], case: Case, supply: CallSupply
    ) -> None:
        self._pair, self._context, self._clock, self._case = pair, pair.context, clock, case
        self._supply = supply
        self._ours = Contestant(pair.runner, pair.reuses_outputs)
        self._contestants = {"candidate": self._ours}
        self._contestants |= {
            name: Contestant(runner, pair.reference_reuses_outputs) for name, runner in baselines.items()
        }
        self._chance = random.Random(self._context.next_seed("sampling"))
        self._overheads: dict[tuple[int, bool], _Overhead] = {}
        self._spent: dict[int, Burst] = {}

    def run(self, rule: StoppingRule, launch_seconds: float) -> CaseTimes:
        self._pair.start(self._case)
        for contestant in self._contestants.values():
            contestant.runner.freeze()
        self._size_bursts()
        if self._ours.burst_size * _LAUNCH_BOUND_SECONDS > _BURST_SECONDS["cuda"]:
            # Launching differs between processes by more than this, and no number of rounds removes that.
            rule = replace(rule, margin=max(rule.margin, 0.015))
        confirmable = self._race(self._contestants, rule, gated=False)
        if self._context.device.type == "cuda" and (gated := self._those_that_queue()):
            self._race(gated, replace(rule, fewest_rounds=5, seconds=rule.seconds / 5, tie_patience=3), gated=True)
        # A runner that does not wait for the GPU would otherwise be credited with less than any call can take.
        on_device = typical_seconds(self._ours.device_turns) if self._ours.device_turns else 0
        least = 0.85 * launch_seconds + max(0.9 * on_device - 2.5e-6, 0)
        self._ours.turns = [replace(turn, seconds=max(turn.seconds, least)) for turn in self._ours.turns]
        return CaseTimes(self._case, self._contestants, confirmable)

    def _size_bursts(self) -> None:
        most_bytes = (self._context.request.environment.memory_bytes or 0) * _GPU_BURST_SHARE or _CPU_BURST_BYTES
        start = time.perf_counter()
        self._spent = {1: Burst.of(self._supply.draw(1))}
        first = self._spent[1]
        size, drawing = byte_count(first.calls[0].inputs) + self._pair.memory.output_bytes, time.perf_counter() - start
        for _ in range(3 if first.layout.is_uniform and size < most_bytes / 16 else 0):
            start = time.perf_counter()
            self._supply.draw(16)
            drawing = min(drawing, (time.perf_counter() - start) / 16)
        self._is_uniform = first.layout.is_uniform
        del first
        most = _MOST_STATEFUL_CALLS if self._pair.stateful else _MOST_CALLS
        fitting = min(most, _DRAWING_SECONDS / drawing, most_bytes / size)
        self._most_calls = _power_of_two(fitting)
        for contestant in self._contestants.values():
            self._grow(contestant)
        # A longer burst spreads its cold start wider and walks more memory, which would tilt a near tie.
        ours = self._ours.burst_size
        alike = [each for each in self._contestants.values() if ours / 2 <= each.burst_size <= ours * 2]
        size = min(each.burst_size for each in alike)
        for each in alike:
            each.burst_size = size

    def _grow(self, contestant: Contestant) -> None:
        """Until a burst is long enough to drown what it costs to start one. This also warms the runner up."""

        def call_seconds() -> float:
            times = self._burst(contestant, contestant.burst_size)
            return max(times.inner, times.outer / _MOST_OUTER_TO_INNER) / contestant.burst_size

        seconds = call_seconds()
        if contestant is not self._ours and seconds < _SLOW_SECONDS:  # Its first call loads its kernels.
            seconds = call_seconds()
        while self._size_for(seconds) >= min(2 * contestant.burst_size, self._most_calls) > contestant.burst_size:
            contestant.burst_size = self._size_for(seconds)
            seconds = call_seconds()

    def _size_for(self, call_seconds: float) -> int:
        return _power_of_two(min(_BURST_SECONDS[self._context.device.type] / call_seconds, self._most_calls))

    def _those_that_queue(self) -> dict[str, Contestant]:
        """Those whose calls can wait behind a gate. Empty unless the candidate is one."""
        found = {}
        for name, contestant in self._contestants.items():
            if size := 0 if self._clock.gate_refusal else self._queued_size(contestant):
                contestant.device_burst_size, found[name] = size, contestant
                continue
            who = "It" if contestant is self._ours else f"The {name} baseline"
            reason = f"{who} {_CANNOT_QUEUE}"
            self._context.warn(
                "no_device_time", f"{self._clock.gate_refusal or reason}, so there is no device speed-up."
            )
            if contestant is self._ours:
                break
        return found

    def _queued_size(self, contestant: Contestant) -> int:
        """Launching takes no time behind a gate, so the candidate's bursts there need more calls to be as long."""
        size, ours = contestant.burst_size, self._ours
        if contestant is ours and size > 1:
            size = min(4 * size, self._most_calls) if typical_seconds(ours.turns) < _LAUNCH_BOUND_SECONDS else size
        elif size == ours.burst_size:
            size = ours.device_burst_size or size
        while size and (stalled := self._burst(contestant, size, gated=True).stalled_after) is not None:
            size = _power_of_two(min(stalled, size - 1)) if min(stalled, size - 1) > 0 else 0
        return size

    def _race(self, contestants: dict[str, Contestant], rule: StoppingRule, *, gated: bool) -> float:
        """Returns how much of one call's time the judge cannot confirm."""

        def turns_of(contestant: Contestant) -> list[TimedTurn]:
            return contestant.device_turns if gated else contestant.turns

        ours, start, rounds = turns_of(self._ours), time.monotonic(), 0
        others = [turns_of(each) for each in contestants.values() if each is not self._ours] or [ours]
        while rounds < 3 or not (
            self._is_short_of_time() or all(rule.is_met(x, ours, time.monotonic() - start) for x in others)
        ):
            for contestant in list(contestants.values())[:: -1 if rounds % 2 else 1]:
                turns_of(contestant).append(self._turn(contestant, gated=gated))
            rounds += 1
            if not gated and rounds >= 3 and self._outgrew_its_bursts():
                rounds = 0
                for turns in (ours, *others):
                    turns.clear()
        return self._confirm(ours, others, gated=gated)

    def _confirm(self, ours: list[TimedTurn], others: list[list[TimedTurn]], *, gated: bool) -> float:
        """Lengthens those of our turns that the outer time does not bear out, and returns its doubt for one call."""
        size = self._ours.calls_in_burst(gated)
        is_lean = self._is_uniform and self._context.device.type == "cuda"
        host_work = ("none" if is_lean else "little") if gated else "little" if is_lean else "much"
        allowance = (
            _LEAST_DOUBT_SECONDS[self._context.device.type]
            + _DOUBT_BY_HOST_WORK[host_work] * self._overhead(size, gated).outer
        ) / size
        if self._context.device.type == "cuda" and held_to_clock(ours, allowance)[1]:
            allowance += self._unclaimed_by_reference(gated) / size
        claimed, (ours[:], disagrees) = typical_seconds(ours), held_to_clock(ours, allowance)
        if disagrees:
            self._context.warn(
                "timer_disagrees",
                f"Its process said that it was done after {claimed * 1e6:,.1f} us a call, but its results came after "
                f"{typical_seconds(ours) * 1e6:,.1f} us. The later time is used.",
            )
        # A whole burst could hide in the allowance, so a gain that goes below it is not borne out.
        least = min(allowance, max(map(typical_seconds, others)) if others[0] is not ours else 0)
        if typical_seconds(ours) < 0.92 * least:
            message = (
                f"Bursts of {size} calls cannot confirm less than {least * 1e6:.3g} us a call, so that time is used."
            )
            self._context.warn("too_quick_to_confirm", message)
            ours[:] = [replace(turn, seconds=max(turn.seconds, least)) for turn in ours]
        return allowance

    def _unclaimed_by_reference(self, gated: bool) -> float:
        """For one burst. Some work, such as cuDNN's on several streams, delays the change between processes."""
        eager = self._contestants["eager"]
        if not (size := eager.calls_in_burst(gated)):
            return 0
        turns = [self._turn(eager, gated=gated, as_ours=True) for _ in range(_CONTROL_BURSTS)]
        return max(median(turn.unclaimed for turn in turns), 0) * size

    def _outgrew_its_bursts(self) -> bool:
        """A candidate that was slow only while its bursts were sized would be timed too coarsely."""
        size = self._size_for(median(turn.seconds + max(turn.unclaimed, 0) for turn in self._ours.turns[-3:]))
        if size <= 4 * self._ours.burst_size:
            return False
        self._ours.burst_size = size
        return True

    def _is_short_of_time(self) -> bool:
        return self._ours.runner.seconds_left < 6 * self._ours.turns[-1].seconds * self._ours.burst_size

    def _turn(self, contestant: Contestant, *, gated: bool, as_ours: bool = False) -> TimedTurn:
        size = contestant.calls_in_burst(gated)
        times = self._burst(contestant, size, gated=gated, as_ours=as_ours)
        overhead = self._overhead(size, gated)
        inner = max(times.inner - overhead.inner, 0.1 * overhead.inner)
        if gated and times.stalled_after is None:
            contestant.host_seconds.append(max(times.queueing - overhead.queueing, 0) / size)
        disturbed = times.stalled_after is not None
        waiting = 1.0 if disturbed else 0.0 if gated else min(times.waited / times.outer, 1)
        return TimedTurn(inner / size, (times.outer - overhead.outer - inner) / size, waiting)

    def _overhead(self, size: int, gated: bool) -> _Overhead:
        if (size, gated) not in self._overheads:
            eager = self._contestants["eager"]
            bursts = [self._burst(eager, size, gated=gated, empty=True) for _ in range(2)]
            if bursts[1].outer < _SLOW_EMPTY_SECONDS:
                bursts += [self._burst(eager, size, gated=gated, empty=True) for _ in range(_EMPTY_BURSTS - 2)]
            self._overheads[size, gated] = _Overhead(
                min(x.inner for x in bursts),
                sorted(x.outer for x in bursts)[len(bursts) // 4],
                min(x.queueing for x in bursts),
            )
        return self._overheads[size, gated]

    def _burst(
        self, contestant: Contestant, size: int, *, gated: bool = False, empty: bool = False, as_ours: bool = False
    ) -> BurstTimes:
        """With `as_ours` or `empty`, a baseline's results are collected like the candidate's, at the same cost."""
        self._context.worker.show_life()
        call_seconds = typical_seconds(contestant.turns) if contestant.turns else 0
        # A stateful reference has to go through every call anyway.
        count = size if self._pair.stateful else min(-(-size // _CALLS_FOR_EACH_SAMPLE), _MOST_SAMPLES)
        samples = self._chance.sample(range(size), count) if empty or as_ours or contestant is self._ours else []
        plan = BurstPlan(gated, empty, contestant.copy_outputs, samples, call_seconds)
        if contestant is self._ours:
            self._spent = {}
            self._spent = {size: (burst := Burst.of(self._supply.take(size)))}
            times = self._clock.run(contestant.runner, burst, plan)
            for index in sorted(times.sampled):
                self._supply.check(burst.calls[index], times.sampled.pop(index))
            return times
        if size not in self._spent:
            calls = next(iter(self._spent.values())).calls
            self._spent[size] = Burst.of([calls[index % len(calls)] for index in range(size)])
        try:
            return replace(self._clock.run(contestant.runner, self._spent[size], plan), sampled={})
        except Rejected as rejection:
            raise BaselineFailed(contestant.runner, rejection) from None


def _power_of_two(most: float) -> int:
    """Few sizes, so that two verdicts of one kernel are likely to have the same."""
    return 1 << max(int(most), 1).bit_length() - 1
