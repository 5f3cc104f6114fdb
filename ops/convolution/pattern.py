"""Finds a 2-d convolution, and the batch norm, the residual and the activation after it."""

from collections.abc import Iterator
from typing import Any

import torch

from ..activations import ACTIVATIONS
from ..matching.lifting import Lifter, term_like
from ..matching.regions import KERNEL_DTYPES, are_close, dominators, is_pointwise, region_above, replay, sums_in
from ..matching.steps import Expression, ProgramStep, Recognised, Term
from ..matching.trace import TracedOp, TracedValue
from .reference import BatchNorm, Geometry

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
"""Each takes the input, weight, bias, mean and variance, whether it trains, the momentum and eps."""


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    if value.tensor.dim() != 4 or value.tensor.dtype not in KERNEL_DTYPES:
        return None
    for total, activation in _before_activations(value, lifter):
        for branch, residual in [*sums_in(total), (total, None)]:
            if branch is not total and not _is_private(branch, lifter):
                continue
            norm, product = _before_norm(branch, lifter)
            if (op := product.op) and _is_plain(op, value) and (not residual or _has_dtype(residual, value)):
                x, weight, bias, stride, padding, dilation, _, _, groups = op.args
                geometry = Geometry([*stride], [*padding], [*dilation], groups)
                after = {"norm": norm, "residual": residual and lifter.exact(residual), "activation": activation}
                keywords = {name: each for name, each in after.items() if each}
                arguments = (lifter.exact(x), _path(weight), _path(bias), geometry)
                recognised = [Recognised("convolution", weight.path, op.module)]
                gains = value.tensor.is_cuda and not value.tensor.is_contiguous() and bool(keywords)
                return term_like(
                    value, ProgramStep("convolution", arguments, keywords, value.number, recognised, gains)
                )
    return None


def _before_activations(value: TracedValue, lifter: Lifter) -> Iterator[tuple[TracedValue, str | None]]:
    """Each value from which an activation gives this one, and at last the value itself."""
    probe = torch.linspace(-9, 9, 73, dtype=torch.float64, device=value.tensor.device)
    for x in dominators(value, is_pointwise):
        region = region_above([value], lambda each, x=x: each is x)
        inner = [x, *(each for op in region.ops for each in op.outputs if each is not value)]
        if region.inputs != [x] or any(y in lifter.results or {*y.users} - {*region.ops} for y in inner):
            continue
        if x.op and (x.op.name in ("convolution", *_BATCH_NORMS) or sums_in(x)):
            wanted = replay([value], {x: probe})[0]
            yield from ((x, name) for name, each in ACTIVATIONS.items() if name and are_close(each(probe), wanted))
    yield value, None


def _before_norm(value: TracedValue, lifter: Lifter) -> tuple[BatchNorm | None, TracedValue]:
    op = value.op
    if not op or op.name not in _BATCH_NORMS or value is not op.outputs[0] or op.args[5]:
        return None, value
    x, weight, bias, mean, variance, _, _, eps = op.args
    if not _is_private(x, lifter) or not all(each is None or _is_weight(each) for each in op.args[1:5]):
        return None, value
    return BatchNorm(_path(mean), _path(variance), _path(weight), _path(bias), eps), x


def _is_plain(op: TracedOp, value: TracedValue) -> bool:
    if op.name != "convolution" or op.args[6] or any(len(each) != 2 for each in op.args[3:6]):
        return False
    return all(_has_dtype(each, value) for each in op.inputs) and all(map(_is_weight, op.inputs[1:]))


def _is_private(value: TracedValue, lifter: Lifter) -> bool:
    """Whether only the next operator needs it."""
    return len(value.users) == 1 and value not in lifter.results


def _is_weight(value: TracedValue) -> bool:
    return value.is_fixed and value.path is not None


def _has_dtype(value: TracedValue, like: TracedValue) -> bool:
    return value.tensor.dtype == like.tensor.dtype


def _path(value: TracedValue | None) -> Any:
    return value and Expression(value.path)
