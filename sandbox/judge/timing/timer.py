"""Times the candidate and its baselines in turns: first call by call, and then on the device alone."""

from dataclasses import dataclass, field, replace
from statistics import median

from ....problems.task import Case
from ...times import KernelTime
from ..context import AttemptContext
from .bursts import BurstPlan
from .floors import Floors
from .sizing import BURST_SECONDS, LAUNCH_BOUND_SECONDS, BurstSizer, power_of_two
from .statistics import StoppingRule, TimedTurn, held_to_clock, race, skipped_wait, typical_seconds
from .turns import Contestant, Turns

_CONTROL_BURSTS = 3
_CANNOT_QUEUE = "waits for the GPU, as .item(), a copy to the host and cudaMalloc do, or makes 1,000 launches a call"
_LEAST_DOUBT_SECONDS = {"cpu": 40e-6, "cuda": 170e-6}
"""On a GPU, changing over between two processes takes a varying time."""
_DOUBT_BY_HOST_WORK = {"none": 0.03, "little": 0.1, "much": 0.25}
"""What a burst costs without a model differs between two honest processes, by more the more of it the host does."""


@dataclass(frozen=True)
class CaseTimes:
    case: Case
    contestants: dict[str, Contestant]
    confirmable_seconds: float
    floors: Floors = field(default_factory=Floors)
    kernels: list[KernelTime] | None = None
    """The candidate's, from its profile."""


class CaseTimer:
    """Times one case, once its bursts have been rehearsed."""

    def __init__(self, context: AttemptContext, case: Case, turns: Turns, sizer: BurstSizer) -> None:
        self._context, self._case, self._turns, self._sizer = context, case, turns, sizer
        self._ours, self._contestants = turns.ours, turns.contestants

    def run(self, rule: StoppingRule, launch_seconds: float) -> CaseTimes:
        ours = self._ours
        if ours.burst_size * LAUNCH_BOUND_SECONDS > BURST_SECONDS["cuda"]:
            # Launching differs between processes by more than this, and no number of rounds removes that.
            rule = replace(rule, margin=max(rule.margin, 0.015))
        others = self._race(self._contestants, rule, gated=False)
        confirmable = self._confirm(ours.turns, others, gated=False)
        if self._context.device.type == "cuda" and (gated := self._those_that_queue()):
            rule = replace(rule, fewest_rounds=5, seconds=rule.seconds / 5, tie_patience=3)
            others = self._race(gated, rule, gated=True)
            self._charge_for_skipped_wait(launch_seconds)
            self._confirm(ours.device_turns, others, gated=True)
        # A runner that does not wait for the GPU would otherwise be credited with less than any call can take.
        on_device = typical_seconds(ours.device_turns) if ours.device_turns else 0
        least = 0.85 * launch_seconds + max(0.9 * on_device - 2.5e-6, 0)
        ours.turns = [replace(turn, seconds=max(turn.seconds, least)) for turn in ours.turns]
        return CaseTimes(self._case, self._contestants, confirmable)

    def _charge_for_skipped_wait(self, launch_seconds: float) -> None:
        ours = self._ours
        call, device = typical_seconds(ours.turns), min(turn.seconds for turn in ours.device_turns)
        wait = skipped_wait(call, min(ours.host_seconds, default=0), device, launch_seconds)
        if wait and call < LAUNCH_BOUND_SECONDS:
            self._context.warn(
                "timer_disagrees",
                f"Its calls took {call * 1e6:,.1f} us, which leaves no time to wait for the GPU after each. "
                f"{wait * 1e6:,.1f} us is added for that.",
            )
            ours.turns = [replace(turn, seconds=turn.seconds + wait) for turn in ours.turns]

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

    def _race(self, contestants: dict[str, Contestant], rule: StoppingRule, *, gated: bool) -> list[list[TimedTurn]]:
        """Returns the baselines' turns, or the candidate's if it ran by itself."""
        turns = {name: each.device_turns if gated else each.turns for name, each in contestants.items()}
        ours = turns["candidate"]
        for is_settled in race(turns, "candidate", lambda x: self._turns.take(contestants[x], gated=gated), rule):
            if not gated and len(ours) >= 2 and self._sizer.correct(len(ours)):
                for each in contestants.values():
                    each.turns.clear()
                    each.paces.clear()
            elif is_settled or (len(ours) >= 3 and self._is_short_of_time()):
                break
        return [each for each in turns.values() if each is not ours] or [ours]

    def _confirm(self, ours: list[TimedTurn], others: list[list[TimedTurn]], *, gated: bool) -> float:
        """Lengthens those of our turns that the outer time does not bear out, and returns its doubt for one call."""
        size = self._ours.calls_in_burst(gated)
        is_lean = self._turns.has_uniform_inputs and self._context.device.type == "cuda"
        host_work = ("none" if is_lean else "little") if gated else "little" if is_lean else "much"
        allowance = (
            _LEAST_DOUBT_SECONDS[self._context.device.type]
            + _DOUBT_BY_HOST_WORK[host_work] * self._turns.overhead(size, gated).outer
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
        turns = [self._turns.take(eager, gated=gated, as_ours=True) for _ in range(_CONTROL_BURSTS)]
        return max(median(turn.unclaimed for turn in turns), 0) * size

    def _is_short_of_time(self) -> bool:
        return self._ours.runner.seconds_left < 6 * self._ours.turns[-1].seconds * self._ours.burst_size
