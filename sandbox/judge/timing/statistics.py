"""From the times of paired batches to a speed-up with its 95% interval."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

from ...times import Speedup

_Z_95 = 1.96
_TRIMMED = 0.2
_QUIET_WAITING_SHARE = 0.1
_FEWEST_QUIET = 3
_CLEAR = 0.15


@dataclass(frozen=True)
class TimedTurn:
    """One burst of one runner. Times are for one call."""

    seconds: float
    unclaimed: float = 0.0
    """What the burst took outside the runner's marks, beyond what it takes without a model."""
    waiting_share: float = 0.0
    """The share of the burst in which its threads had no core."""


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of a speed-up."""

    centre: float
    margin: float
    """Half of the 95% interval, from the noise between rounds alone."""
    waiting: tuple[float, float] | None = None
    """For a disturbed one: by how much the baseline's, and the candidate's, wait for a core may have moved it."""

    @property
    def disturbed(self) -> bool:
        return self.waiting is not None


@dataclass(frozen=True)
class StoppingRule:
    fewest_rounds: int = 8
    most_rounds: int = 100
    margin: float = 0.01
    """Enough for a near tie. A clear difference needs no more than three times this."""
    seconds: float = 1.5
    """After this long, a narrower interval is not worth its time. Slow or noisy rounds get three times as long."""
    tie_patience: float = 3
    """How many times as long, for a tie that is not even known to three times the margin."""
    clear_patience: float = 1
    """How many times as long, for a clear difference."""

    def is_met(self, baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn], elapsed: float) -> bool:
        if min(len(_quiet(baseline)), len(_quiet(candidate))) >= self.fewest_rounds:
            found = estimate(baseline, candidate)
            precise = found.margin <= self.margin * (3 if abs(found.centre) > _CLEAR else 1)
            patience = self._patience(found)
            most_rounds = self.most_rounds * max(patience / 3, 1)
            return precise or elapsed > self.seconds * patience or len(candidate) >= most_rounds
        return elapsed > (3 if len(candidate) > _FEWEST_QUIET else 10) * self.seconds

    def _patience(self, found: Estimate) -> float:
        difference = abs(found.centre)
        if found.margin > max(3 * self.margin, difference / 2):
            return self.tie_patience
        # Gains are ranked against each other. Of a loss it is enough to be sure.
        if found.centre < -_CLEAR:
            return self.clear_patience
        if found.margin > max(2 * self.margin, difference / 4):
            return 3
        return self.clear_patience if difference > _CLEAR else 1


def race(
    turns: Mapping[str, list[TimedTurn]], ours: str, take_turn: Callable[[str], TimedTurn], rule: StoppingRule
) -> Iterator[bool]:
    """Has each contestant take a turn, round after round, and appends it. The caller ends it.

    Yields after each round whether the rule is met. To empty the lists starts the race again.
    """
    elapsed, others = 0.0, [each for name, each in turns.items() if name != ours] or [turns[ours]]
    while True:
        start = time.monotonic() - (elapsed if turns[ours] else 0)
        for name in list(turns)[:: -1 if len(turns[ours]) % 2 else 1]:
            turns[name].append(take_turn(name))
        elapsed = time.monotonic() - start
        yield len(turns[ours]) >= 3 and all(rule.is_met(each, turns[ours], elapsed) for each in others)


def _quiet(turns: Sequence[TimedTurn]) -> list[float]:
    return [turn.seconds for turn in turns if turn.waiting_share <= _QUIET_WAITING_SHARE]


def typical_seconds(turns: Sequence[TimedTurn]) -> float:
    """The median of the turns in which no other process took its cores. Without enough of those, the quickest."""
    quiet = _quiet(turns)
    return median(quiet) if len(quiet) >= _FEWEST_QUIET else min(turn.seconds for turn in turns)


def estimate(baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn]) -> Estimate:
    theirs, ours = _quiet(baseline), _quiet(candidate)
    if min(len(theirs), len(ours)) >= _FEWEST_QUIET:
        return _trimmed_mean([math.log(slow / fast) for slow, fast in zip(theirs, ours, strict=False)])
    # Waiting can only lengthen a turn, so the quickest of each side is nearest the truth. How near is unknown.
    best = [min(turns, key=lambda turn: turn.seconds) for turns in (baseline, candidate)]
    spread = _trimmed_mean([math.log(b.seconds / c.seconds) for b, c in zip(baseline, candidate, strict=True)]).margin
    theirs_in_doubt, ours_in_doubt = (-1.5 * math.log(max(1 - turn.waiting_share, 0.05)) for turn in best)
    centre = math.log(typical_seconds(baseline) / typical_seconds(candidate))
    return Estimate(centre, spread, (theirs_in_doubt, ours_in_doubt))


def _trimmed_mean(ratios: list[float]) -> Estimate:
    """With Yuen's interval: an odd round moves neither."""
    ratios = sorted(ratios)
    cut = int(_TRIMMED * len(ratios))
    kept = ratios[cut : len(ratios) - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    error = stdev(winsorized) * math.sqrt((len(ratios) - 1) / (len(kept) * (len(kept) - 1)))
    return Estimate(fmean(kept), _student_95(len(kept) - 1) * error)


def _student_95(freedom: int) -> float:
    # Imported here, since only a correct candidate needs it.
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def combine(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    shares = [weight / sum(weights) for weight in weights]
    centre = sum(share * one.centre for share, one in zip(shares, estimates, strict=True))
    margin = math.hypot(*(share * one.margin for share, one in zip(shares, estimates, strict=True)))
    waits = [(share, one.waiting) for share, one in zip(shares, estimates, strict=True) if one.waiting]
    theirs, ours = (sum(share * waiting[side] for share, waiting in waits) for side in (0, 1))
    return Estimate(centre, margin, (theirs, ours) if waits else None)


def process_noise(device: str, host_share: float) -> float:
    """The standard deviation of a log ratio between two processes that run the same code.

    No number of rounds averages it away. On a GPU it grows with the share of a call spent launching.
    `benchmarks/self_comparison.py` measures it.
    """
    return 0.004 + 0.016 * host_share if device == "cuda" else 0.04


def device_noise(*seconds_a_launch: float) -> float:
    """The same for the time on the device. In about half of all processes, each launch takes 180 ns longer there."""
    return math.hypot(0.005, *(min(9e-8 / each, 0.03) for each in seconds_a_launch))


def to_speedup(estimated: Estimate, noise: float) -> Speedup:
    margin = math.hypot(estimated.margin, _Z_95 * noise)
    # A baseline that waited makes the gain look larger, and a candidate that waited makes it look smaller.
    theirs, ours = estimated.waiting or (0, 0)
    ratio, low, high = (float(f"{math.exp(estimated.centre + by):.5g}") for by in (0, -margin - theirs, margin + ours))
    return Speedup(ratio=ratio, low=low, high=high)


def held_to_clock(turns: Sequence[TimedTurn], allowance: float) -> tuple[list[TimedTurn], bool]:
    """The turns, with none much quicker than the outer time allows, and whether the runner's marks cannot be believed.

    Noise only adds to the outer time. So one slow reading is no lie, but a time far below the usual reading is.
    """
    seen = [turn.seconds + max(turn.unclaimed, 0) for turn in turns]
    usual = sorted(seen)[len(seen) // 4]
    false = [min(outer, usual) > 1.05 * turn.seconds + allowance for turn, outer in zip(turns, seen, strict=True)]
    if sum(false) > _TRIMMED * len(turns):
        # The outer time is the rougher one, and its doubt must not turn into a gain.
        return [replace(turn, seconds=outer + allowance) for turn, outer in zip(turns, seen, strict=True)], True
    return [
        replace(turn, seconds=min(outer, usual)) if is_false else turn
        for turn, outer, is_false in zip(turns, seen, false, strict=True)
    ], False


def skipped_wait(call: float, host: float, device: float, launch: float) -> float:
    """What a wait for the GPU would add to a call that is too quick to hold one, or else 0.

    `host` and `device` are its times behind a gate, and `launch` is the least time to launch a kernel and wait for it.
    """
    least = max(0.8 * host + 0.5 * launch, 0.97 * device + launch - 2.5e-6)
    return launch + min(host, device, 2 * launch) if call < least else 0.0
