"""Whether a result agrees with the reference's. Looser than a verdict, which had an fp64 run to go by."""

from collections.abc import Mapping
from typing import Any

import torch

from .loading import Kernel
from .tensors.compare import Bound, form_fault, sample, share_of_bound, typical_size
from .tensors.kinds import comparable, dtype_name, is_wide_float
from .tensors.tree import leaves

_RELATIVE = {torch.float64: 1e-9, torch.float32: 4e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_RELATIVE_IN_FP8 = 0.2


def output_fault(kernel: Kernel, args: tuple[Any, ...], got: Any, expected: Any) -> str | None:
    """By the problem's own checker, if it has one. `args` are untouched inputs."""
    if kernel.is_function:
        result = kernel.problem.check_implementation(args[0], got)
        result = (result, "") if isinstance(result, bool) else result
        passed, message = result if isinstance(result, tuple) else (not result, result)
        return None if passed else message or "the task's checker refused it"
    if has_checker(kernel):
        return kernel.problem.check_output(args, got) or None
    ours, theirs = (dict(leaves(value, "output")) for value in (got, expected))
    return difference(ours, theirs, kernel.manifest["bounds"], by_distribution=is_by_distribution(kernel))


def has_checker(kernel: Kernel) -> bool:
    return kernel.is_function or hasattr(kernel.problem, "check_output")


def is_by_distribution(kernel: Kernel) -> bool:
    return (kernel.manifest["rng"] or getattr(kernel.problem, "RNG", None)) == "distribution"


@torch.no_grad()
def difference(
    got: dict[str, Any], expected: dict[str, Any], bounds: Mapping[str, float], *, by_distribution: bool = False
) -> str | None:
    """Both map paths to leaves. `bounds` are the verdict's, by dtype."""
    if fault := form_fault(got, expected, values=not by_distribution):
        return fault.message
    for path, wanted in expected.items():
        if isinstance(wanted, torch.Tensor):
            pair = comparable(got[path]), comparable(wanted)
            verified = bounds.get(dtype_name(wanted.dtype), 0.0)
            if wrong := _spread_difference(*pair) if by_distribution else _value_difference(*pair, verified):
                return f"{path} {wrong}"
    return None


def _value_difference(got: torch.Tensor, expected: torch.Tensor, verified_bound: float) -> str | None:
    bound = Bound(0.0, 0.0)
    if expected.is_floating_point() or expected.is_complex():
        relative = _RELATIVE.get(expected.dtype.to_real(), _RELATIVE_IN_FP8)
        sizes = sample(expected if is_wide_float(expected.dtype) else expected.float()).abs()
        bound = Bound(2 * verified_bound + relative * typical_size(sizes[sizes.isfinite()]), relative)
    wrong = share_of_bound(got, expected, bound) > 1
    count = int(wrong.sum())
    # A rounding error can tip a threshold or a choice, though seldom. It moves a quantised value by one.
    is_next_code = count and expected.element_size() == 1 and not bound.rtol and expected.dtype != torch.bool
    is_next_code = is_next_code and int((got[wrong].long() - expected[wrong].long()).abs().max()) == 1
    allowed = expected.numel() // (100 if is_next_code else 100_000)
    return f"differs in {count} of {expected.numel()} elements" if count > allowed else None


def _spread_difference(got: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Each side drew its own numbers, so only their level and spread can be compared."""
    got, expected = got.double(), expected.double()
    if expected.isfinite().all() and not got.isfinite().all():
        return "is not finite"
    if expected.numel() < 1000:
        return None
    moved = max(abs(got.mean() - expected.mean()), abs(got.std() - expected.std()))
    return "has another mean or spread" if moved > 0.25 * expected.std() + 1e-4 * abs(expected.mean()) else None
