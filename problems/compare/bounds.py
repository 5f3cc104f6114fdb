"""How far an output may be from the truth: `atol + rtol * abs(truth)`, calibrated for each output of each call."""

import math
from dataclasses import dataclass, replace

import torch

from ...runtime.tensors.compare import FP32_MOST, Bound, relative_floor, sample, typical_size

PRECISION_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_COARSEST_WORK = 0.03
_FEW = 64
_GROSS = 0.1
"""An element further off than this share of its size has flipped. It was not rounded."""
_MARGIN_FOR_THE_MEDIAN = 8


@dataclass(frozen=True)
class Calibration:
    """What a comparison of the native run with the fp64 run shows of one output."""

    scale: float
    """The size of a typical element."""
    error: float
    """The reference's own absolute error, beyond rounding its result."""
    elements: int
    agrees: bool
    """False if the two runs are unrelated: the fp64 run is then no truth."""
    flipped: float = 0.0
    """The share of elements that are too far off to have been rounded."""
    median: float = 0.0
    """The reference's error in its middle element, of those that are not zero."""

    @property
    def swamped(self) -> bool:
        """Whether the reference's own error widens the bound to a quarter of a typical element."""
        return 16 * self.error > self.scale > 0

    def joined(self, other: "Calibration") -> "Calibration":
        """Merges another call's calibration into that of a small output, whose few numbers can be small or exact by
        luck.
        """
        if self.elements >= _FEW:
            return self
        return replace(self, scale=max(self.scale, other.scale), error=max(self.error, other.error))


def has_few_elements(tensor: torch.Tensor) -> bool:
    return 0 < tensor.numel() < _FEW


def calibrate(native: torch.Tensor, truth: torch.Tensor) -> Calibration:
    """What is left out becomes zero, since to select elements waits for the GPU."""
    if not native.numel():
        return Calibration(0.0, 0.0, 0, agrees=True)
    rough, exact = sample(native), sample(truth)
    finite = rough.isfinite() & exact.isfinite()
    rough, exact = rough.where(finite, 0), exact.where(finite, 0)
    size, error = exact.abs(), (rough - exact).abs()
    # Where terms cancel exactly, as in some gradients, the native run holds nothing but their rounding noise.
    cancelled = (size > 0) & (size < 1e-6 * rough.abs())
    scale = typical_size(size.masked_fill(cancelled, 0))
    middle = error.masked_fill(size == 0, math.nan).nanmedian().nan_to_num(0)
    count, cancelled_count, median = torch.stack([finite.sum().double(), cancelled.sum().double(), middle]).tolist()
    if cancelled_count > count // 2:
        scale = max(scale, typical_size(rough[cancelled].abs()) / torch.finfo(native.dtype).eps)
    gross = error > _GROSS * (size + scale)
    excess = (error - 4 * torch.finfo(native.dtype).eps * size).clamp_min(0).masked_fill(gross, 0)
    worst, gross_count = torch.stack([excess.max(), gross.sum().double()]).tolist()
    if (rounded := int(count - gross_count)) >= 10_000 and worst:
        worst = min(worst, 16 * excess.topk(rounded // 1000).values[-1].item())
        if 16 * worst > scale:
            # A few channels must not make the bound useless for all. They are judged element by element.
            worst = min(worst, max(16 * excess.topk(rounded // 100).values[-1].item(), scale / 32))
    share = gross_count / max(count, 1)
    return Calibration(scale, worst, native.numel(), agrees=share <= 0.1, flipped=share, median=median)


def make_bound(dtype: torch.dtype, calibration: Calibration, floor: float) -> Bound:
    scale, error = calibration.scale, calibration.error
    # An error that the problem amplifies gets 100 times the reference's, but never enough to let fp16 through.
    amplified = min(100 * error, FP32_MOST * scale)
    comparable = (8 if calibration.elements < _FEW else 4) * error
    info = torch.finfo(dtype)
    underflow = info.tiny * (info.eps if dtype == torch.float16 else 1)
    return Bound(max(floor * scale, amplified, comparable, underflow), floor)


def median_bound(dtype: torch.dtype, calibration: Calibration, floor: float) -> Bound | None:
    """What half of the elements must meet, where the reference's error lies in a few and has widened the bound of all.

    Padding does that where a mask adds -1e9 to all of a row's scores: fp32 loses them in that sum, and fp64 does not.
    """
    bound = make_bound(dtype, calibration, floor)
    atol = max(floor * calibration.scale, FP32_MOST * calibration.scale, _MARGIN_FOR_THE_MEDIAN * calibration.median)
    is_widened = calibration.elements >= _FEW and 4 * calibration.error >= bound.atol > 2 * atol > 0
    return Bound(atol, floor) if is_widened else None


def neighbouring_codes(dtype: torch.dtype) -> Bound:
    """A bound of one fp8 code, for where nothing is known of the value before the cast."""
    info = torch.finfo(dtype)
    return Bound(info.tiny * info.eps, info.eps)


def operand_bound(exact: torch.Tensor, runs: list[torch.Tensor], fp32_floor: float) -> Bound | None:
    """The bound of a step's operand, from samples of the fp64 run and of the others, the native one first.

    None if no run rounded it. Unlike an output's bound, it is narrow for small values, where a cast has fine steps.
    """
    errors = torch.stack([(run.double() - exact).abs() for run in runs]).amax(dim=0)
    size, errors = exact.abs()[errors.isfinite()], errors[errors.isfinite()]
    if not errors.any():
        return None
    # Its own type does not say how it was computed: a router's scores are cast up from bf16.
    usual = (errors / size)[errors > 0].median().item()
    rtol = max(fp32_floor, relative_floor(runs[0].dtype, 1, tf32=False), min(8 * usual, _COARSEST_WORK))
    excess = (errors - rtol / 2 * size).clamp_min(0)
    worst = min(excess.max().item(), 16 * excess.quantile(0.999).item())
    return Bound(max(4 * worst, fp32_floor * typical_size(size)), rtol)
