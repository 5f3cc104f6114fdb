"""From the times of paired batches to a speed-up with its 95% interval."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev
from typing import Self

from ...times import Speedup

_Z_95 = 1.96
TRIMMED = 0.2
_QUIET_WAITING_SHARE = 0.1
_FEWEST_QUIET, _ENOUGH_QUIET = 3, 8
_STALL = 2
"""A turn is taken for stalled at this many times the lower quartile of its side."""
_LEAST_UNSTALLED_SHARE = 0.01
_COST_OF_STALLS = 0.3
"""Work that is stalled is also slower: threads spin for each other, and caches go cold. By this much of the share."""
_CLEAR = 0.15
_SMALL_DOUBT, _BEARABLE_DOUBT = 0.3, 0.48
_BUSY_PATIENCE = 10


@dataclass(frozen=True)
class TimedTurn:
    """One burst of one runner. Times are for one call."""

    seconds: float
    unclaimed: float = 0.0
    """What the burst took outside the runner's marks, beyond what it takes without a model."""
    waiting_share: float = 0.0
    """The share of `seconds` that was lost to other processes, by the runner's word. At 1, how much is unknown."""

    @property
    def is_quiet(self) -> bool:
        return self.waiting_share <= _QUIET_WAITING_SHARE

    @property
    def unstalled(self) -> float:
        """Its time without the waiting, as far as that is known."""
        return self.seconds * (1 - self.waiting_share if self.waiting_share < 1 else 1)

    def stalled_until(self, seconds: float) -> Self:
        """This turn lengthened to `seconds`, with the added time counted as waiting."""
        share = 1 - self.unstalled / seconds if self.waiting_share < 1 else 1
        return replace(self, seconds=seconds, waiting_share=share)


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of a speed-up."""

    centre: float
    margin: float
    """Half of the 95% interval, from the noise between rounds alone."""
    waiting: tuple[float, float] | None = None
    """For a disturbed one: how much lower, and how much higher, it may be for the time lost to other processes."""

    @property
    def disturbed(self) -> bool:
        return self.waiting is not None

    @property
    def doubt(self) -> float:
        return sum(self.waiting or ())

    @property
    def promises_gain(self) -> bool:
        """Whether it is a clear gain once the waiting that the runners report is taken off."""
        return self.centre + (self.waiting[1] if self.waiting else 0) > _CLEAR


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
    believed: Callable[[Sequence[TimedTurn]], Sequence[TimedTurn]] = list
    """What will be credited of the candidate's turns."""

    def is_met(self, baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn], elapsed: float) -> bool:
        if len(candidate) < self.fewest_rounds:
            return elapsed > (3 if len(candidate) > _FEWEST_QUIET else 10) * self.seconds
        found = estimate(baseline, self.believed(candidate))
        precise = found.margin <= self.margin * (3 if abs(found.centre) > _CLEAR else 1)
        patience = self._patience(found)
        if found.promises_gain and found.doubt > _SMALL_DOUBT:
            # One turn of the candidate that escapes the stalls can settle it.
            is_shown = to_speedup(found, 0).low > math.exp(_CLEAR) and found.doubt + found.margin <= _BEARABLE_DOUBT
            precise, patience = False, 3 if is_shown or is_mostly_quiet(baseline) else _BUSY_PATIENCE
        elif found.disturbed:
            # Quiet rounds may yet come.
            precise, patience = precise and found.doubt <= _SMALL_DOUBT, max(patience, 3)
        most_rounds = self.most_rounds * max(patience / 3, 1) * (2 if found.disturbed else 1)
        return precise or elapsed > self.seconds * patience or len(candidate) >= most_rounds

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


def is_mostly_quiet(turns: Sequence[TimedTurn]) -> bool:
    return 2 * sum(turn.is_quiet for turn in turns) > len(turns)


def typical_seconds(turns: Sequence[TimedTurn]) -> float:
    """The median of the turns in which no other process took its cores. Without enough of those, the quickest."""
    quiet = [turn.seconds for turn in turns if turn.is_quiet]
    return median(quiet) if len(quiet) >= _FEWEST_QUIET else min(turn.seconds for turn in turns)


def estimate(baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn]) -> Estimate:
    """Estimates the speed-up: from the quiet turns if there are enough, and otherwise with a wider interval."""
    ratios = _quiet_ratios(baseline, candidate)
    if len(ratios) >= max(min(_ENOUGH_QUIET, len(candidate) / 2), _FEWEST_QUIET):
        return _trimmed_mean(ratios)
    return _disturbed(baseline, candidate)


def _quiet_ratios(baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn]) -> list[float]:
    """The log ratios of quiet turns that are near in time, since a machine's speed drifts.

    A stall may go unreported, and shows only in a long turn. But the candidate may also be slow now and then by itself,
    so it is excused no more long turns than the baseline had.
    """
    their_stalls = _stalls(baseline)
    our_stalls = _stalls(candidate)[: len(their_stalls)]
    ratios, slow, fast = [], None, None
    for place, (theirs, ours) in enumerate(zip(baseline, candidate, strict=True)):
        slow = theirs if theirs.is_quiet and place not in their_stalls else slow
        fast = ours if ours.is_quiet and place not in our_stalls else fast
        if slow and fast:
            ratios.append(math.log(slow.seconds / fast.seconds))
            slow = fast = None
    return ratios


def _stalls(turns: Sequence[TimedTurn]) -> list[int]:
    """The places of quiet turns that are far longer than the others, the longest first."""
    quiet = sorted(((turn.seconds, place) for place, turn in enumerate(turns) if turn.is_quiet), reverse=True)
    return [place for seconds, place in quiet if seconds > _STALL * quiet[-1 - len(quiet) // 4][0]]


def _disturbed(baseline: Sequence[TimedTurn], candidate: Sequence[TimedTurn]) -> Estimate:
    """Estimates the speed-up when too few turns were quiet.

    The times without the waiting are the best guess, but the candidate reports its own waiting and must gain nothing by
    that. So they only give the high end. The low end sets the baseline without its waiting against the candidate's
    quickest turn, waiting included.
    """
    pairs = list(zip(baseline, candidate, strict=True))
    guess = _trimmed_mean([math.log(theirs.unstalled / ours.unstalled) for theirs, ours in pairs])
    as_seen = _trimmed_mean([math.log(theirs.seconds / ours.seconds) for theirs, ours in pairs])
    theirs, ours = (sorted(turns, key=lambda turn: turn.seconds)[:_FEWEST_QUIET] for turns in (baseline, candidate))
    quickest = math.log(theirs[0].seconds / ours[0].seconds)
    proven = math.log(median(map(_least_seconds, theirs)) / ours[0].seconds)
    # One lucky turn must not make a tie look like a gain, or like a loss.
    credible = max(min(quickest, max(as_seen.centre, proven)), min(as_seen.centre, 0))
    centre = min(guess.centre, credible)
    unknown = -math.log(_LEAST_UNSTALLED_SHARE) if all(turn.waiting_share >= 1 for turn in ours) else 0
    return Estimate(centre, guess.margin, (max(centre - proven, 0), guess.centre - centre + unknown))


def _least_seconds(turn: TimedTurn) -> float:
    """The least that this turn could have taken on a quiet machine."""
    share = (1 - turn.waiting_share) * (1 - _COST_OF_STALLS * turn.waiting_share)
    return turn.seconds * max(share, _LEAST_UNSTALLED_SHARE)


def _trimmed_mean(ratios: list[float]) -> Estimate:
    """The trimmed mean with Yuen's interval. An outlying round moves neither."""
    ratios = sorted(ratios)
    cut = int(TRIMMED * len(ratios))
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
    lower, higher = (sum(share * waiting[side] for share, waiting in waits) for side in (0, 1))
    return Estimate(centre, margin, (lower, higher) if waits else None)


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
    lower, higher = estimated.waiting or (0, 0)
    ends = (0, -margin - lower, margin + higher)
    ratio, low, high = (float(f"{math.exp(estimated.centre + by):.5g}") for by in ends)
    return Speedup(ratio=ratio, low=low, high=high)
