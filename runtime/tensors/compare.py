"""What every comparison of a result with a reference shares: the judge's, a first call's and a whole model's."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from .tree import describe, text_of

_FP32_EPS = 2.0**-23
_FP32_LEAST = 2e-5
"""Room for fast-math intrinsics. Rounding once to fp16 errs 24 times more."""
FP32_MOST = 2e-4
_TF32 = 1e-3
_SAMPLE = 2**20
_GAP = 10
"""In powers of two, between fill values and the rest."""


@dataclass(frozen=True)
class Bound:
    atol: float
    rtol: float

    def halved(self) -> "Bound":
        return Bound(self.atol / 2, self.rtol / 2)


EXACT = Bound(0.0, 0.0)


@dataclass(frozen=True)
class FormFault:
    code: str
    message: str


def form_fault(got: dict[str, Any], expected: dict[str, Any], *, values: bool = True) -> FormFault | None:
    """Both map paths to leaves. Checks everything but the values of tensors, and `values` of plain leaves."""
    if got.keys() != expected.keys():
        wanted, given = (
            ", ".join(f"{path}: {describe(leaf)}" for path, leaf in list(side.items())[:8]) or "nothing"
            for side in (expected, got)
        )
        return FormFault("wrong_structure", f"The reference returns {wanted}. The candidate returns {given}.")
    for path, wanted in expected.items():
        given = got[path]
        message = f"{path} is {describe(given)}, and the reference's is {describe(wanted)}."
        if isinstance(wanted, torch.Tensor) != isinstance(given, torch.Tensor):
            return FormFault("wrong_structure", message)
        if not isinstance(wanted, torch.Tensor):
            if values and not _plain_values_agree(given, wanted):
                return FormFault("mismatch", message)
        elif given.shape != wanted.shape:
            return FormFault("wrong_shape", f"Wrong shape: {message}")
        elif (given.dtype, given.layout) != (wanted.dtype, wanted.layout):
            return FormFault("wrong_dtype", f"Wrong dtype: {message}")
        elif given.device != wanted.device:
            return FormFault("wrong_device", f"{path} is on {given.device}, and the reference's on {wanted.device}.")
    return None


def _plain_values_agree(given: Any, wanted: Any) -> bool:
    wanted = wanted.item() if getattr(wanted, "shape", None) == () else wanted  # One of numpy's scalars.
    if isinstance(given, float) and isinstance(wanted, float):
        return math.isclose(given, wanted, rel_tol=1e-4) or (math.isnan(given) and math.isnan(wanted))
    return given == wanted if isinstance(wanted, int | float | str | None) else text_of(given) == text_of(wanted)


def relative_floor(dtype: torch.dtype, longest_reduction: int, tf32: bool) -> float:
    """What a right kernel may lose at this precision, however exact the reference is."""
    eps = torch.finfo(dtype).eps
    if eps > _FP32_EPS:
        return 2 * eps
    # A serial sum of n terms errs by about sqrt(n) roundings, far more than torch's tree does.
    floor = min(max(2 * _FP32_EPS * math.sqrt(longest_reduction), _FP32_LEAST), FP32_MOST)
    if eps < _FP32_EPS:
        return floor * 1e-6
    return _TF32 if tf32 else floor


def share_of_bound(given: torch.Tensor, wanted: torch.Tensor, bound: Bound) -> torch.Tensor:
    """Above 1 where an element is wrong. inf and NaN match only themselves."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return (given != wanted) * 2.0
    wide = given.dtype if given.is_complex() or given.dtype == torch.float64 else torch.float32
    given, wanted = given.to(wide), wanted.to(wide)
    share = (given - wanted).abs() / wanted.abs().mul_(bound.rtol).add_(bound.atol)
    if not bool(share.isnan().any()):
        return share
    equal = (given == wanted) | (given.isnan() & wanted.isnan())
    return share.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(equal, 0)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if tensor.numel() <= _SAMPLE:
        return tensor.reshape(-1).double()
    # A stride could fall in step with a dimension, and see a single column.
    generator = torch.Generator(tensor.device).manual_seed(0)
    index = torch.randint(tensor.numel(), (_SAMPLE,), generator=generator, device=tensor.device)
    return (tensor.half() if tensor.element_size() == 1 else tensor).take(index).double()  # fp8 has no `take`.


def typical_size(size: torch.Tensor) -> float:
    """The root mean square of finite sizes, less zeros and fill values such as -1e9 that stand far above the rest."""
    if not size.numel():
        return 0.0
    # On a GPU that others use too, each wait for a result costs milliseconds, so the usual case has only one.
    counts, peak = size > 0, size.max()
    parts = (counts.sum(), (counts & (size <= peak / 2**_GAP)).sum(), (size / peak).square().sum(), peak)
    count, far_below, squares, largest = torch.stack([part.double() for part in parts]).tolist()
    if far_below >= (fewest := max(8, 0.01 * count)):
        octaves, sizes = (part.tolist() for part in size[counts].log2().floor().unique(return_counts=True))
        for place in range(len(octaves) - 1, 0, -1):
            if octaves[place] - octaves[place - 1] > _GAP and sum(sizes[:place]) >= fewest:
                peak = (size := size[counts & (size < 2.0 ** octaves[place])]).max()
                return ((size / peak).square().mean().sqrt() * peak).item()
    return math.sqrt(squares / count) * largest if count else 0.0
