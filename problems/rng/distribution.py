"""Tests whether two samplers have one distribution, from many outputs on the same input.

Each output is reduced to a few numbers. Calls are independent, so under the null hypothesis these numbers are
exchangeable between reference and candidate, and a rank test on them keeps its level whatever the distribution.
What a feature needs to know is learnt from other calls than those that are tested.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ...runtime.tensors.compare import Bound, share_of_bound

FALSE_REJECTION_RATE = 1e-3
PILOT_CALLS = 32
TESTED_CALLS = 64
CALLS = PILOT_CALLS + TESTED_CALLS
_MOST_ELEMENTS = 2**17
_MOST_PAIRED = 128


@dataclass(frozen=True)
class Difference:
    feature: str
    p_value: float
    reference: float
    candidate: float

    def __str__(self) -> str:
        return f"{self.feature} ({self.candidate:.4g} against {self.reference:.4g}, p = {self.p_value:.1g})"


def thinned(output: torch.Tensor, seed: int) -> torch.Tensor:
    """A large output is tested on a secret choice of rows and columns, the first and last among them.

    A complex one gets a last dimension for its two parts.
    """
    generator = torch.Generator().manual_seed(seed)
    while output.numel() > _MOST_ELEMENTS:
        axis = max(range(output.ndim), key=output.size)
        length = output.shape[axis]
        # Neighbours stay together, since shared noise shows between them.
        pairs = torch.randperm(length // 2, generator=generator)[: length // 4] * 2
        kept = torch.cat([pairs, pairs + 1, torch.tensor([0, length - 1])]).unique()
        output = output.index_select(axis, (kept if len(kept) < length else kept[:1]).to(output.device))
    return (torch.view_as_real(output.resolve_conj()) if output.is_complex() else output).to(torch.float64, copy=True)


def differences(reference: torch.Tensor, candidate: torch.Tensor, level: float) -> list[Difference]:
    """Both hold `CALLS` outputs along dimension 0. If they have one distribution, any is found with chance `level`."""
    from scipy.stats import mannwhitneyu

    if not reference.numel():
        return []
    ours, theirs = _standardised(reference, candidate)
    learnt = _Directions(ours[:PILOT_CALLS], theirs[:PILOT_CALLS])
    pairs = list(zip(_features(ours[PILOT_CALLS:], learnt), _features(theirs[PILOT_CALLS:], learnt), strict=True))
    found = []
    for (name, expected), (_, got) in pairs:
        left, right = expected.cpu().numpy(), got.cpu().numpy()
        p_value = float(np.nan_to_num(mannwhitneyu(left, right).pvalue, nan=1.0))  # pyright: ignore
        if p_value < level / len(pairs):
            found.append(Difference(name, p_value, float(left.mean()), float(right.mean())))
    return found


def fixed_elements(reference: torch.Tensor) -> torch.Tensor:
    """Where the reference gave one value in every call."""
    return (reference == reference[0]).all(dim=0)


def without_rounding(outputs: torch.Tensor, pilot: torch.Tensor, bound: Bound) -> torch.Tensor:
    """Where `pilot` has one value, puts that in place of any within `bound`, so that no test sees how it was rounded.

    Values further off stay, since they may be rare events.
    """
    is_near = share_of_bound(outputs, pilot[0], bound) <= 1
    return pilot[0].where(is_near & fixed_elements(pilot), outputs)


def is_plausible(output: torch.Tensor, reference: torch.Tensor) -> bool:
    """A coarse test of one output against a dozen of the reference's: it catches stale, noiseless or wild ones."""
    if output.numel() < 256:
        return bool(output.isfinite().all()) or not bool(reference.isfinite().all())
    half = len(reference) // 2
    outputs = torch.cat([reference, output[None]]).nan_to_num(1e30, 1e30, -1e30)
    centre = outputs[:half].mean(dim=0)
    distances = (outputs[half:] - centre).abs().flatten(1).mean(dim=1)
    usual, distance = distances[:-1], distances[-1]
    room = 30 * usual.std() + 0.25 * usual.mean() + 1e-4 * centre.abs().mean()
    return bool((distance - usual.mean()).abs() <= room)


def _standardised(reference: torch.Tensor, candidate: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    reference, candidate = (side.reshape(len(side), *(side.shape[1:] or (1,))) for side in (reference, candidate))
    pilot = reference[:PILOT_CALLS].nan_to_num(0, 0, 0)
    centre, spread = pilot.mean(dim=0), pilot.std(dim=0)
    least = max(0.1 * spread.mean().item(), 1e-3 * centre.abs().mean().item(), 1e-30)
    spread = spread.clamp_min(least)

    def scale(side: torch.Tensor) -> torch.Tensor:
        # The grid hides rounding, which a rank test would otherwise see in an element that takes few values.
        return ((side - centre) / spread).nan_to_num(20, 20, -20).clamp(-20, 20).mul(8).round().div(8).float()

    return scale(reference), scale(candidate)


class _Directions:
    """Where the pilot calls suggest that the two differ. The tested calls then confirm it or not."""

    def __init__(self, reference: torch.Tensor, candidate: torch.Tensor) -> None:
        self.mean = candidate.mean(dim=0) - reference.mean(dim=0)
        self.spread = (candidate.std(dim=0) + 0.1).log() - (reference.std(dim=0) + 0.1).log()
        self.covariances = [
            _covariances(candidate, axis).mean(dim=0) - _covariances(reference, axis).mean(dim=0)
            for axis in range(1, reference.ndim)
        ]


def _covariances(outputs: torch.Tensor, axis: int) -> torch.Tensor:
    """For each call, the products between the first slices along `axis`."""
    slices = outputs.movedim(axis, 1)[:, :_MOST_PAIRED]
    slices = slices.reshape(*slices.shape[:2], -1)
    return (slices @ slices.mT).triu(1) / slices.shape[2]


def _features(outputs: torch.Tensor, learnt: _Directions) -> Iterator[tuple[str, torch.Tensor]]:
    """Each feature's name, and its value for each call."""

    def mean(values: torch.Tensor) -> torch.Tensor:
        return values.flatten(1).mean(dim=1)

    variance = mean(outputs.square())
    yield "the mean", mean(outputs)
    yield "the variance", variance
    yield "the skew", mean(outputs**3) / (variance + 1e-9) ** 1.5
    yield "the tails (kurtosis)", mean(outputs**4) / (variance + 1e-9) ** 2
    yield "the shape of the centre", mean(outputs.abs()) / (variance + 1e-9).sqrt()
    yield "the mean of particular elements", mean(outputs * learnt.mean**3)
    yield "the variance of particular elements", mean(outputs.square() * learnt.spread**3)
    yield "the dependence between calls", mean((outputs[0::2] - outputs[1::2]).square())
    for axis, direction in enumerate(learnt.covariances, start=1):
        if (length := outputs.shape[axis]) > 1:
            along = f"along dimension {axis - 1}"
            neighbours = outputs.narrow(axis, 0, length - 1) * outputs.narrow(axis, 1, length - 1)
            yield f"the dependence between neighbours {along}", mean(neighbours)
            yield f"the noise shared {along}", mean(outputs.sum(dim=axis, keepdim=True).square()) / length
            yield f"the covariances {along}", mean(_covariances(outputs, axis) * direction**3)
