"""Compares what a call gave with what it should have given, in chunks, on the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ...runtime.tensors.compare import Bound, sample, share_of_bound
from ...runtime.tensors.kinds import dtype_name
from ..findings import OutputError

_CHUNK = 2**25


@dataclass(frozen=True)
class Target:
    """What one tensor should be."""

    native: torch.Tensor
    truth: torch.Tensor
    bound: Bound
    swamped: bool = False
    """The reference amplifies its own rounding so much that the bound says little."""
    median_bound: Bound | None = None
    """A narrower one, which half of the elements must meet."""

    def narrowed_for(self, got: torch.Tensor) -> "Target":
        """With the median's bound in place of its own, if most of `got` is outside that."""
        if self.median_bound is None:
            return self
        given, truth = sample(got.to(self.truth.device)), sample(self.truth)
        is_outside = (share_of_bound(given, truth, self.median_bound) > 1)[truth != 0]
        return replace(self, bound=self.median_bound) if 2 * is_outside.sum() > is_outside.numel() else self


def worst_error(name: str, got: torch.Tensor, target: Target) -> OutputError:
    worst, place, wrong = -1.0, 0, 0
    for start, share in _shares_of_bound(got, target):
        top, where = share.max(dim=0)
        if (top := top.item()) > 1:
            wrong += int((share > 1).sum())
        if top > worst:
            worst, place = top, start + int(where)
    index = [*_unravel(place, got.shape)]
    given, wanted = (_number(t[tuple(index)]) if got.numel() else 0 for t in (got, target.truth))
    return OutputError(
        output=name,
        dtype=dtype_name(got.dtype),
        shape=list(got.shape),
        index=index,
        got=given.real,
        expected=wanted.real,
        imaginary=(given.imag, wanted.imag) if got.is_complex() else None,
        error=abs(given - wanted) if worst > 0 else 0.0,
        bound=target.bound.atol + (target.bound.rtol * abs(wanted) if math.isfinite(abs(wanted)) else 0),
        wrong=wrong,
    )


def _number(element: torch.Tensor) -> complex:
    return (element.float() if element.is_floating_point() and element.element_size() == 1 else element).item()


def reference_errs_as_much(error: OutputError, target: Target) -> bool:
    """Whether rounding alone could explain this many wrong elements. A sound reference keeps to half of the bound."""
    if not target.swamped:
        return False
    strict = Target(target.truth, target.truth, target.bound.halved())
    return error.wrong <= worst_error(error.output, target.native, strict).wrong


def wrong_elements(got: torch.Tensor, target: Target) -> torch.Tensor:
    mask = torch.empty(got.numel(), dtype=torch.bool, device=got.device)
    for start, share in _shares_of_bound(got, target):
        mask[start : start + share.numel()] = share > 1
    return mask.reshape(got.shape)


def count_true(mask: torch.Tensor) -> int:
    """Counts a mask's true elements in chunks, since a sum widens the whole mask to int64."""
    return sum(int(chunk.sum()) for chunk in mask.reshape(-1).split(_CHUNK))


def _shares_of_bound(got: torch.Tensor, target: Target) -> Iterator[tuple[int, torch.Tensor]]:
    flat = [tensor.reshape(-1) for tensor in (got, target.truth)]
    flat.append(flat[1] if target.native is target.truth else target.native.reshape(-1))
    for start in range(0, got.numel(), _CHUNK):
        given, truth, native = (tensor[start : start + _CHUNK].to(got.device) for tensor in flat)
        share = share_of_bound(given, truth, target.bound)
        if target.native is not target.truth and bool((share > 1).any()):
            # Where rounding flipped or overflowed the reference itself, its answer is as good as the truth.
            flipped = share_of_bound(native, truth, target.bound) > 1
            share = share.where(~flipped, share.minimum(share_of_bound(given, native, target.bound)))
        yield start, share


def _unravel(place: int, shape: torch.Size) -> Iterator[int]:
    for axis in range(len(shape)):
        yield place // max(math.prod(shape[axis + 1 :]), 1) % max(shape[axis], 1)
