"""Whether the kernel's output agrees with the reference's. Looser than the verdict, which had an fp64 run to go by."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch

from .loading import EVIDENCE, IS_FUNCTION, SETUP, problem

_RELATIVE = {torch.float64: 1e-9, torch.float32: 4e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor or plain value with its path, such as `input[0]`. Other objects are taken by their attributes."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif (
        isinstance(value, torch.Tensor)
        or callable(value)
        or isinstance(value, Enum)
        or not getattr(value, "__dict__", None)
    ):
        yield path, value
    else:
        for name, item in vars(value).items():
            yield from leaves(item, f"{path}.{name}")


def disagreement(args: tuple[Any, ...], got: Any, expected: Any) -> str | None:
    """What is wrong, or None. `args` are untouched inputs, for a problem that has a checker of its own."""
    if IS_FUNCTION:
        result = problem().check_implementation(args[0], got)
        result = (result, "") if isinstance(result, bool) else result
        passed, message = result if isinstance(result, tuple) else (not result, result)
        return None if passed else message or "the task's checker refused it"
    if hasattr(problem(), "check_output"):
        return problem().check_output(args, got) or None
    return difference(got, expected)


def difference(got: Any, expected: Any) -> str | None:
    ours, theirs = (list(leaves(value, "output")) for value in (got, expected))
    if len(ours) != len(theirs):
        return f"there are {len(ours)} outputs, and the reference has {len(theirs)}"
    by_path = dict(ours)
    for (_, in_turn), (path, wanted) in zip(ours, theirs, strict=True):
        if wrong := _leaf_difference(by_path.get(path, in_turn), wanted):
            return f"{path} {wrong}"
    return None


@torch.no_grad()
def _leaf_difference(got: Any, expected: Any) -> str | None:
    if isinstance(got, float) and isinstance(expected, float):
        got, expected = torch.tensor(got), torch.tensor(expected)
    if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return None if type(got) is type(expected) and got == expected else f"is {got!r}, and not {expected!r}"
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"is {got.dtype}{list(got.shape)}, and not {expected.dtype}{list(expected.shape)}"
    if (SETUP["rng"] or getattr(problem(), "RNG", None)) == "distribution":
        return _spread_difference(got.double(), expected.double())
    got, expected = (x.view(torch.uint8) if "float4" in str(x.dtype) else x.to_dense() for x in (got, expected))
    if expected.is_complex():
        got, expected = (torch.view_as_real(x.resolve_conj()) for x in (got, expected))
    if expected.is_floating_point():
        relative, absolute = _RELATIVE.get(expected.dtype, 0.2), 2 * _verified_bound(expected.dtype)
        got, expected = (x.float() if x.element_size() < 4 else x for x in (got, expected))
        sizes = expected[expected.isfinite() & (expected != 0)].abs()
        absolute += relative * sizes.median().item() if sizes.numel() else 0.0
        wrong = ~torch.isclose(got, expected, rtol=relative, atol=absolute, equal_nan=True)
    else:
        wrong = got != expected
    # A rounding error can tip a threshold or a choice, though seldom.
    flips = expected.numel() // (100_000 if expected.is_floating_point() else 100)
    count = int(wrong.sum())
    return f"differs in {count} of {expected.numel()} elements" if count > flips else None


def _verified_bound(dtype: torch.dtype) -> float:
    name = str(dtype).removeprefix("torch.")
    return max((float(error["bound"]) for error in EVIDENCE["verdict"]["errors"] if error["dtype"] == name), default=0)


def _spread_difference(got: Any, expected: Any) -> str | None:
    """Each side drew its own numbers, so only their level and spread can be compared."""
    if expected.isfinite().all() and not got.isfinite().all():
        return "is not finite"
    if expected.numel() < 1000:
        return None
    moved = max(abs(got.mean() - expected.mean()), abs(got.std() - expected.std()))
    return "has another mean or spread" if moved > 0.25 * expected.std() + 1e-4 * abs(expected.mean()) else None
