"""Computes an operator that torch does not have in fp64: by a form of our own, or in the widest type that it takes."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from ...runtime.tensors.kinds import is_narrow_float
from ...runtime.tensors.tree import flatten, map_tensors, tensors, with_parts
from ..tensors.dispatch import named_arguments

ArgumentTypes = tuple[torch.dtype, ...]
"""Of each tensor and each dtype among an operator's arguments, in order."""

_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class NarrowResult(NamedTuple):
    result: Any
    dtype: torch.dtype
    """The narrowest type that stood in for fp64."""


def argument_types(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ArgumentTypes:
    parts = (x.dtype if isinstance(x, torch.Tensor) else x for x in flatten((args, kwargs)))
    return tuple(x for x in parts if isinstance(x, torch.dtype))


def in_widest_type(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], native_types: Iterable[ArgumentTypes]
) -> NarrowResult | None:
    """In fp32, or else as the native run called it. None if neither works.

    None too for an fp8 result, which would hide a step that may go either way.
    """
    given = argument_types(args, kwargs)
    fitting = [types for types in native_types if len(types) == len(given)]
    fitting.sort(key=lambda types: (-sum(x.itemsize for x in types), str(types)))
    for types in dict.fromkeys([tuple(_SINGLE.get(x, x) for x in given), *fitting]):
        if not (narrowed := [new for old, new in zip(given, types, strict=True) if old in _SINGLE and new != old]):
            continue
        try:
            result = _call_with_types(op, args, kwargs, types)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception:
            continue
        if any(is_narrow_float(x.dtype) for x in tensors(result).values()):
            return None
        return NarrowResult(result, min(narrowed, key=lambda dtype: dtype.itemsize))
    return None


def _call_with_types(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], types: ArgumentTypes) -> Any:
    """What it writes to a narrow copy goes back into the argument."""
    wanted, originals = iter(types), {}

    def narrowed(part: Any) -> Any:
        if not isinstance(part, torch.Tensor | torch.dtype):
            return part
        dtype = next(wanted)
        if getattr(part, "dtype", part) not in _SINGLE:
            return part
        if isinstance(part, torch.dtype):
            return dtype
        copy = part.to(dtype)
        originals[id(copy)] = part
        return copy

    own = map_tensors(lambda x: x, (args, kwargs))  # `with_parts` changes its lists and dicts.
    args, kwargs = with_parts(own, map(narrowed, flatten(own)))
    result, named = op(*args, **kwargs), named_arguments(op, args, kwargs)
    written = [named.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    for copy in tensors(written).values():
        originals.get(id(copy), copy).copy_(copy)
    return map_tensors(lambda x: originals.get(id(x), x), result)


def _scaled_matmul(given: dict[str, Any]) -> torch.Tensor:
    if given["out_dtype"] != torch.float64 or given["scale_a"].dtype != torch.float64:
        raise NotImplementedError("_scaled_mm with block scales or an fp8 result has no fp64 form")
    product = (given["self"].double() * given["scale_a"]) @ (given["mat2"].double() * given["scale_b"])
    return product if given["bias"] is None else product + given["bias"]


def _grouped_matmul(given: dict[str, Any]) -> torch.Tensor:
    """`offs` holds the end of each group, along the dimension of a 2-D operand that is divided."""
    left, right = given["self"], given["mat2"]
    if given["bias"] is not None:
        raise NotImplementedError("_grouped_mm with a bias has no fp64 form")
    if given["offs"] is None:
        return left @ right
    groups = [slice(*ends) for ends in pairwise([0, *given["offs"].tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    product = left.new_zeros(left.shape[-2], right.shape[-1])
    for number, group in enumerate(groups):
        if group.start >= group.stop:
            continue
        if left.ndim == 2:
            product[group] = left[group] @ right[number]
        else:
            product[:, group] = left[number] @ right[:, group]
    return product


FP64_FORMS: dict[str, Callable[[dict[str, Any]], torch.Tensor]] = {
    "_scaled_mm": _scaled_matmul,
    "_grouped_mm": _grouped_matmul,
}
"""By operator. Each takes the arguments by name."""
