"""Times the candidate and its baselines in turns: first call by call, and then on the device alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from ....problems.task import Case
from ...times import KernelTime
from ..context import AttemptContext
from .bursts import BurstPlan
from .correction import LAUNCH_BOUND_SECONDS, Credited, Measured, OuterSlack, credit, held_to_clock, honest_delay
from .floors import Floors
from .sizing import BURST_SECONDS, BurstSizer, power_of_two
from .statistics import StoppingRule, TimedTurn, estimate, is_mostly_quiet, race
from .turns import Contestant, Turns

_CONTROL_BURSTS = 3
_ROUNDS_TO_SEE_LOAD, _LONGEST_BURST_TO_REPEAT = 5, 0.2
_CANNOT_QUEUE = "waits for the GPU, as .item(), a copy to the host and cudaMalloc do, or makes 1,000 launches a call"
_LEAST_DOUBT_SECONDS = {"cpu": 40e-6, "cuda": 170e-6}
"""On a GPU, changing over between two processes takes a varying time."""
_DOUBT_BY_HOST_WORK = {"none": 0.03, "little": 0.1, "much": 0.25}
"""What a burst costs without a model differs between two honest processes, by more the more of it the host does."""


@dataclass(frozen=True)
class CaseTimes:
    case: Case
    contestants: dict[str, Contestant]
    """With their turns as measured."""
    credited: Credited
    """The candidate's turns, as far as they are believed."""
    confirmable_seconds: float
    floors: Floors = field(default_factory=Floors)
    kernels: list[KernelTime] | None = None
    """The candidate's, from its profile."""

    def measured(self, name: str, *, on_device: bool) -> list[TimedTurn]:
        contestant = self.contestants.get(name)
        return [] if contestant is None else contestant.device_turns if on_device else contestant.turns

    def turns(self, name: str, *, on_device: bool) -> list[TimedTurn]:
        """The turns that count: the candidate's as credited, and a baseline's as measured."""
        if name == "candidate":
            return self.credited.device_turns if on_device else self.credited.turns
        return self.measured(name, on_device=on_device)


class CaseTimer:
    """Times one case, once its bursts have been rehearsed."""

    def __init__(self, context: AttemptContext, case: Case, turns: Turns, sizer: BurstSizer) -> None:
        self._context, self._case, self._turns, self._sizer = context, case, turns, sizer
        self._ours, self._contestants = turns.ours, turns.contestants
        self._long_size: int | None = None
        """Of the candidate's bursts, when the machine was found to be busy."""

    def run(self, rule: StoppingRule, launch_seconds: float) -> CaseTimes:
        ours = self._ours
        if ours.burst_size * LAUNCH_BOUND_SECONDS > BURST_SECONDS["cuda"]:
            # Launching differs between processes by more than this, and no number of rounds removes that.
            rule = replace(rule, margin=max(rule.margin, 0.015))
        by_call, on_device = self._race(self._contestants, rule, gated=False), None
        if self._context.device.type == "cuda" and (gated := self._those_that_queue()):
            rule = replace(rule, fewest_rounds=5, seconds=rule.seconds / 5, tie_patience=3)
            on_device = self._race(gated, rule, gated=True)
        credited = credit(by_call, on_device, min(ours.host_seconds, default=0), launch_seconds)
        for warning in credited.warnings:
            self._context.warn(warning.code, warning.message)
        return CaseTimes(self._case, self._contestants, credited, by_call.slack.allowance)

    def _those_that_queue(self) -> dict[str, Contestant]:
        """Those whose calls can wait behind a gate. Empty unless the candidate is one."""
        found = {}
        for name, contestant in self._contestants.items():
            if size := 0 if self._turns.gate_refusal else self._queued_size(contestant):
                contestant.device_burst_size, found[name] = size, contestant
                continue
            who = "It" if contestant is self._ours else f"The {name} baseline"
            reason = f"{who} {_CANNOT_QUEUE}"
            self._context.warn(
                "no_device_time", f"{self._turns.gate_refusal or reason}, so there is no device speed-up."
            )
            if contestant is self._ours:
                break
        return found

    def _queued_size(self, contestant: Contestant) -> int:
        size, plan = self._sizer.behind_gate(contestant), BurstPlan(gated=True)
        while size and (stalled := self._turns.burst(contestant, size, plan).stalled_after) is not None:
            size = power_of_two(min(stalled, size - 1)) if min(stalled, size - 1) > 0 else 0
        return size

    def _race(self, contestants: dict[str, Contestant], rule: StoppingRule, *, gated: bool) -> Measured:
        turns = {name: each.device_turns if gated else each.turns for name, each in contestants.items()}
        ours, on_cpu = turns["candidate"], self._context.device.type == "cpu"
        rule = replace(rule, believed=self._believed) if on_cpu else rule
        for is_settled in race(turns, "candidate", lambda x: self._turns.take(contestants[x], gated=gated), rule):
            if not gated and len(ours) >= 2 and (self._sizer.correct(len(ours)) or (on_cpu and self._adapt_to_load())):
                for each in contestants.values():
                    each.turns.clear()
                    each.paces.clear()
            elif is_settled or (len(ours) >= 3 and self._is_short_of_time()):
                break
        size, slack = self._ours.calls_in_burst(gated), self._slack(gated)
        if not on_cpu and held_to_clock(ours, slack)[1]:
            slack = replace(slack, allowance=slack.allowance + self._unclaimed_by_reference(gated) / size)
        return Measured(ours, [each for each in turns.values() if each is not ours], size, slack)

    def _believed(self, ours: Sequence[TimedTurn]) -> list[TimedTurn]:
        return held_to_clock(ours, self._slack(gated=False))[0]

    def _adapt_to_load(self) -> bool:
        """Shortens the bursts, once, if most of eager's turns are stalled.

        Returns whether the race has to start again.
        """
        ours, eager = self._ours, self._contestants["eager"]
        if self._long_size or len(eager.turns) < _ROUNDS_TO_SEE_LOAD:
            return False
        quickest = min(turn.seconds for turn in ours.turns) * ours.burst_size
        if (
            is_mostly_quiet(eager.turns)
            or quickest > _LONGEST_BURST_TO_REPEAT
            or ours.runner.seconds_left < 50 * quickest
        ):
            return False
        self._long_size, found = ours.burst_size, estimate(eager.turns, ours.turns)
        self._turns.expect_stalls()
        self._turns.overhead(ours.burst_size, gated=False)
        if found.promises_gain:
            self._sizer.shorten()
        return True

    def _slack(self, gated: bool) -> OuterSlack:
        """How far a runner's marks may lie below the outer time.

        Bursts that were cut short on a busy machine let it hide no more of a call than long ones.
        """
        size, device = self._ours.calls_in_burst(gated), self._context.device.type
        is_lean = self._turns.has_uniform_inputs and device == "cuda"
        host_work = ("none" if is_lean else "little") if gated else "little" if is_lean else "much"

        def overhead(calls: int) -> float:
            return self._turns.overhead(calls, gated).outer / calls

        def allowance(calls: int) -> float:
            return _LEAST_DOUBT_SECONDS[device] / calls + _DOUBT_BY_HOST_WORK[host_work] * overhead(calls)

        if device == "cuda":
            return OuterSlack(allowance(size))
        eager, long_size = self._contestants["eager"], max(self._long_size or 0, size)
        noise = honest_delay(eager.turns) * eager.burst_size / size
        spared = max(allowance(size) - allowance(long_size), 0)
        return OuterSlack(allowance(size) - spared, max(overhead(size) - overhead(long_size), 0), noise + spared)

    def _unclaimed_by_reference(self, gated: bool) -> float:
        """How much longer the outer time of one burst is than the marked time, for the reference itself.

        Some work, such as cuDNN's on several streams, delays the change between processes.
        """
        eager = self._contestants["eager"]
        if not (size := eager.calls_in_burst(gated)):
            return 0
        turns = [self._turns.take(eager, gated=gated, as_ours=True) for _ in range(_CONTROL_BURSTS)]
        return max(median(turn.unclaimed for turn in turns), 0) * size

    def _is_short_of_time(self) -> bool:
        return self._ours.runner.seconds_left < 6 * self._ours.turns[-1].seconds * self._ours.burst_size
