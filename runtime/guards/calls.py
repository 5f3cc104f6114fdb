"""Describes a call as its form and its sizes. Calls of one form differ only in their sizes and values."""

import hashlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards

from ..manifest import SizeRange
from ..tensors.kinds import dtype_name, is_strided
from ..tensors.tree import flatten, text_of, with_paths

_OWN_KEYS = {type(None), tuple, bool, torch.dtype, torch.device}
"""No value of another type is equal to one of these, once numbers are written out."""
_WRITTEN_OUT = {int, float, str}


class Signature(NamedTuple):
    form: dict[str, str]
    """Each argument by its path, such as `input[0]` or `input['mask']`."""
    sizes: dict[str, Any]
    """Each number by its path, and each dimension of a tensor as `PATH#DIMENSION`, in the order of the parts."""


def parts_of(args: Any, kwargs: dict[str, Any], index: int | None) -> list[Any]:
    return flatten((tuple(args), kwargs), index)[1:]


def signature_of(parts: list[Any]) -> Signature:
    form, sizes = {}, {}
    for path, part in with_paths(parts, "input"):
        if isinstance(part, torch.Tensor):
            form[path] = f"{tensor_form(part)} with {part.dim()} dimensions{layout_of(part)}"
            sizes |= {f"{path}#{dim}": size for dim, size in enumerate(() if part.is_nested else part.shape)}
        elif type(part) is int:
            form[path], sizes[path] = "an integer", part
        elif type(part) is float and math.isfinite(part):
            form[path], sizes[path] = "a float", part
        elif type(part) is not tuple:
            form[path] = leaf_form(part)
        elif path != "input" and (part[2] or not part[1]):
            form[path] = f"a {part[0]}" if part[2] else "empty"
    return Signature(form, sizes)


def tensor_form(tensor: torch.Tensor) -> str:
    subclass = "" if type(tensor) in (torch.Tensor, torch.nn.Parameter) else f"{type(tensor).__name__} of "
    return f"{subclass}{dtype_name(tensor.dtype)} on {tensor.device.type}"


def layout_of(tensor: torch.Tensor, *, alignment: bool = True) -> str:
    """Empty for a contiguous, aligned tensor."""
    if tensor.is_nested:  # As `nn.TransformerEncoder` makes of a padded batch. It has no shape.
        return ", nested"
    if tensor.layout != torch.strided:
        return f", {str(tensor.layout).removeprefix('torch.')}"
    notes = ", conjugated" * tensor.is_conj() + ", negated" * tensor.is_neg()
    if alignment and (offset := tensor.data_ptr() % 16):
        notes += f", {offset} bytes past a multiple of 16"
    if tensor.is_contiguous():
        return notes
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    is_dense = tensor.permute(order).is_contiguous()
    return (f", in the order {order}" if is_dense else f", with the strides {list(tensor.stride())}") + notes


def leaf_form(leaf: Any) -> str:
    """A string that is more than a word may be a prompt, which no package should carry."""
    if isinstance(leaf, str) and not (leaf.isidentifier() and len(leaf) <= 24):
        return f"a string with the digest {hashlib.sha256(leaf.encode(errors='replace')).hexdigest()[:12]}"
    if isinstance(leaf, torch.device | torch.Generator):
        return f"a {type(leaf).__name__}"
    return getattr(leaf, "__qualname__", None) or text_of(leaf)


def key_of(part: Any) -> Any:
    """A quick, hashable stand-in for a part. Parts with equal keys have equal signatures."""
    if (kind := type(part)) in _OWN_KEYS:
        return part
    if kind is torch.Tensor and part.layout is torch.strided and not part.is_nested:
        return part.shape, part.dtype, part.device, part.stride(), part.data_ptr() % 16, part.is_conj(), part.is_neg()
    if isinstance(part, torch.Tensor):
        return part.dim() if part.is_nested else part.shape, part.device, tensor_form(part), layout_of(part)
    return repr(part) if kind in _WRITTEN_OUT else leaf_form(part)


def likeness_to(args: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], bool] | None:
    """A quicker test still, for a call without gradients. None unless all arguments are plain, aligned tensors."""
    if not (args and all(type(x) is torch.Tensor and is_strided(x) and not x.data_ptr() % 16 for x in args)):
        return None
    # This is how torch.compile guards its own graphs. It sees autocast in the dispatch keys.
    check, count = TensorGuards(*args, dynamic_dims_sizes=None, dynamic_dims_strides=None).check, len(args)
    is_grad_enabled = torch.is_grad_enabled

    def is_like(others: tuple[Any, ...]) -> bool:
        if len(others) != count or is_grad_enabled() or not check(*others):
            return False
        for tensor in others:  # noqa: SIM110 (a generator would cost as much as all the rest)
            if tensor.data_ptr() % 16:
                return False
        return True

    return is_like


def volume_step(sizes: dict[str, float], ranges: dict[str, SizeRange]) -> int:
    """Zero up to the largest end of one range. It then rises with each 9% of the product of all sizes that may vary.

    Each size is verified up to its limit with the others low, but an offset or a grid overflows by their product.
    """
    free = {x: y for x, y in ranges.items() if type(sizes[x]) is int and y["low"] < y["high"] and not y["sum_of"]}
    lows = {name: max(rule["low"], 1) for name, rule in free.items()}
    volume = math.prod(max(sizes[name], 1) for name in free)
    is_verified = any(volume * lows[x] <= math.prod(lows.values()) * max(y["high"], 1) for x, y in free.items())
    return 0 if is_verified else math.ceil(8 * math.log2(volume))


def size_out_of_range(sizes: dict[str, float], ranges: dict[str, SizeRange]) -> str | None:
    """The name of the first such size."""
    free = (x for x, rule in ranges.items() if not rule["sum_of"] and not rule["low"] <= sizes[x] <= rule["high"])
    tied = (x for x, rule in ranges.items() if rule["sum_of"] and sizes[x] != sum(sizes[y] for y in rule["sum_of"]))
    return next(free, None) or next(tied, None)
