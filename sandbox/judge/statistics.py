"""From the times of paired batches to a speed-up with its 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, stdev

from ..verdict import Speedup

_Z_95 = 1.96
_TRIMMED = 0.2


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of a speed-up."""

    centre: float
    margin: float
    """Half of the 95% interval, from the noise between rounds alone."""


def estimate(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """A trimmed mean of the rounds' log ratios, with Yuen's interval: a disturbed round moves neither."""
    ratios = sorted(math.log(theirs / ours) for theirs, ours in zip(baseline, candidate, strict=True))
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
    return Estimate(centre, math.hypot(*(share * one.margin for share, one in zip(shares, estimates, strict=True))))


def process_noise(device: str, host_share: float) -> float:
    """The standard deviation of a log ratio between two processes that run the same code.

    No number of rounds averages it away. On a GPU it grows with the share of a call spent launching.
    `benchmarks/self_comparison.py` measures it.
    """
    return 0.004 + 0.016 * host_share if device == "cuda" else 0.04


def to_speedup(estimated: Estimate, noise: float) -> Speedup:
    margin = math.hypot(estimated.margin, _Z_95 * noise)
    ratio, low, high = (float(f"{math.exp(estimated.centre + side * margin):.5g}") for side in (0, -1, 1))
    return Speedup(ratio=ratio, low=low, high=high)


def batch_mean(times: Sequence[float], waking_allowance: float) -> float:
    """A mean, so that work cannot be hidden in a few calls. The first is forgiven a little for its cold start."""
    if len(times) < 3:
        return fmean(times)
    usual = median(times[1:])
    first = max(usual, times[0] - waking_allowance) if times[0] > usual else times[0]
    return fmean([first, *times[1:]])
