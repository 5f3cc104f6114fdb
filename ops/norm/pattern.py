"""Finds a norm: a value that depends, through a reduction, on one other value of its shape and on up to two vectors."""

import itertools
from typing import Any, NamedTuple

import torch

from ..matching.lifting import Lifter
from ..matching.regions import (
    KERNEL_DTYPES,
    Subgraph,
    are_close,
    constants_in,
    dominators,
    first_rows,
    fits_in,
    is_pointwise,
    keeps_rows,
    random_like,
    readers_of,
    region_above,
    replay,
    rows_behind,
    sums_in,
)
from ..matching.steps import Expression, ProgramStep, Recognised, Term
from ..matching.trace import TracedValue
from .reference import Norm, norm

REDUCTIONS = ("mean", "sum", "var", "var_mean", "std", "linalg_vector_norm", "native_layer_norm", "_fused_rms_norm")
_SCALES = (1e-6, 1e-3, 3.0, 1e-18)
"""Of the random inputs. An eps shows only in those that are about as small as its root."""


class FoundNorm(NamedTuple):
    input: TracedValue
    how: Norm
    """With traced values for its weights."""
    region: Subgraph

    @property
    def dtype(self) -> torch.dtype:
        return (self.weights[0] if self.weights else self.input).tensor.dtype

    @property
    def weights(self) -> list[Any]:
        return [each for each in self.how[:2] if each is not None]

    @property
    def module(self) -> str:
        return next(op.module for op in self.region.ops if op.name in REDUCTIONS)

    def with_weights(self, convert: Any) -> Norm:
        weight, bias = (None if each is None else convert(each) for each in self.how[:2])
        return self.how._replace(weight=weight, bias=bias)

    def as_argument(self) -> Norm:
        return self.with_weights(lambda weight: Expression(weight.path))

    def recognised(self, lifter: Lifter) -> Recognised:
        last = self.region.ops[-1].number
        holder = next(call for call in lifter.trace.calls if last in call.ops)
        place = self.weights[0].path if self.weights else f"{holder.path}#{last - holder.ops.start}"
        return Recognised("layer_norm" if self.how.centered else "rms_norm", place, self.module)


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    if not (found := find_norm(value, lifter, adds=True)):
        return None
    total, is_read_again, parts = rows_behind(found.input), _is_read_again(found, lifter), _terms_of(found, lifter)
    x = lifter.rows(parts[0] if parts else total, found.dtype)
    keywords: dict[str, Any] = {"residual": lifter.rows(parts[1], found.dtype)} if parts else {}
    keywords |= {"keeps_sum": False} if parts and not is_read_again else {}
    # torch has one kernel for a plain layer norm too.
    gains = bool(parts) or sum(not keeps_rows(op) for op in found.region.ops) > 1
    step = ProgramStep("norm", (x, found.as_argument()), keywords, value.number, [found.recognised(lifter)], gains)
    if parts and is_read_again:
        lifter.provided[total] = Term(step, "[1]", x.shape, x.dtype)
    return Term(step, "[0]", x.shape, x.dtype)


def find_norm(value: TracedValue, lifter: Lifter, *, adds: bool = False) -> FoundNorm | None:
    """The longest that ends in this value. A layer norm ends in an RMS norm.

    Its input fits in its dtype. For a step that `adds` the terms of a sum itself, it is enough that those do.
    """
    regions, too_wide = [], None
    for x in dominators(value, lambda op: is_pointwise(op) or keeps_rows(op) or op.name in REDUCTIONS):
        region = region_above([value], lambda each, x=x: each is x)
        is_alike = x.tensor.shape[-1:] == value.tensor.shape[-1:] and x.tensor.numel() == value.tensor.numel() > 1
        if is_alike and region.has(*REDUCTIONS):
            regions.append((x, region))
    for x, region in reversed(regions):
        if found := _fitted(value, x, region):
            dtypes = {each.tensor.dtype for each in found.weights} or {x.tensor.dtype}
            if len(dtypes) > 1 or found.dtype not in KERNEL_DTYPES:
                return lifter.refuse("norm", found.module, "its weights are not all fp32, all fp16 or all bf16")
            if fits_in(x, found.dtype) or (adds and _terms_of(found, lifter)):
                return found
            too_wide = found
    if too_wide:
        return lifter.refuse("norm", too_wide.module, "its input has a wider dtype than its weights")
    if regions and regions[0][1].has("sqrt", "rsqrt", "pow", *REDUCTIONS[2:]):  # A mere sum looks like no norm.
        module = next(op.module for op in regions[0][1].ops if op.name in REDUCTIONS)
        lifter.refuse("norm", module, "it is neither an RMS norm nor a layer norm over the last dimension")
    return None


def _fitted(value: TracedValue, x: TracedValue, region: Subgraph) -> FoundNorm | None:
    weights = [each for each in region.inputs if each is not x]
    if len(weights) > 2 or not all(_is_vector_for(each, x) for each in weights):
        return None
    given = random_like(region.inputs)
    roles = [*dict.fromkeys(itertools.permutations([*weights, None, None][:2]))]
    choices = itertools.product(roles, [*constants_in(region.ops), 0.0], (False, True), (0.0, 1.0))
    left = [FoundNorm(x, Norm(*role, *rest), region) for role, *rest in choices if role[0] or not rest[2]]
    for scale in _SCALES:
        if left:
            rows = (given[x] + 0.5) * scale
            wanted = first_rows(replay([value], given | {x: rows})[0])
            left = [y for y in left if are_close(norm(first_rows(rows), y.with_weights(given.get))[0], wanted)]
    if left:  # Only a row of zeros tells the tiniest eps from none.
        zeros = torch.zeros_like(given[x])
        wanted = first_rows(replay([value], given | {x: zeros}, region.ops)[0])
        left = [y for y in left if y.how.eps or wanted.isnan().all()]
    return left[0] if left else None


def _is_vector_for(weight: TracedValue, x: TracedValue) -> bool:
    return weight.path is not None and weight.tensor.shape == x.tensor.shape[-1:] and weight.tensor.is_contiguous()


def _is_read_again(found: FoundNorm, lifter: Lifter) -> bool:
    total = rows_behind(found.input)
    return any(op not in found.region.ops for op in readers_of(total)) or total in lifter.results


def _terms_of(found: FoundNorm, lifter: Lifter) -> list[TracedValue]:
    """Those of a sum that the norm adds itself. If it is read again, the product before it does, where there is one."""
    total = rows_behind(found.input)
    terms = [each for pair in sums_in(total)[:1] for each in pair]
    if not all(fits_in(each, found.dtype) for each in terms):
        return []
    if not lifter.is_needed_only_as(total, found.dtype, found.region.ops):
        return []
    parts = [*map(rows_behind, terms)]
    are_arguments = all(each.path for each in parts) and total.op and not total.op.written
    return parts if are_arguments or not _is_read_again(found, lifter) else []
