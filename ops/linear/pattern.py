"""Finds products with weights, the norm before them, and the bias, activation, gate and residual after them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..activations import ACTIVATIONS
from ..dispatch import FEW_ROWS, rows_in
from ..matching.lifting import Lifter
from ..matching.regions import (
    KERNEL_DTYPES,
    are_close,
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
from ..matching.steps import Expression, ProgramStep, Recognised, Term, Unexplained
from ..matching.trace import TracedOp, TracedValue
from ..norm.pattern import find_norm

_COLUMN_VIEWS = ("slice", "split", "split_with_sizes")


class WeightView(NamedTuple):
    """Consecutive output features of one of the module's tensors."""

    path: str
    suffix: str
    """Such as `.T`, or empty."""
    rows: range
    total: int

    @property
    def expression(self) -> Expression:
        part = "" if len(self.rows) == self.total else f"[{self.rows.start}:{self.rows.stop}]"
        return Expression(self.path + self.suffix + part)

    def half(self, which: int) -> "WeightView":
        size = len(self.rows) // 2
        return self._replace(rows=self.rows[which * size :][:size])


class WeightProduct(NamedTuple):
    """`input @ weight.T + bias`."""

    output: TracedValue
    input: TracedValue
    weight: WeightView
    bias: WeightView | None

    def half(self, which: int) -> "WeightProduct":
        return self._replace(weight=self.weight.half(which), bias=self.bias and self.bias.half(which))


class _Epilogue(NamedTuple):
    products: list[WeightProduct]
    """Two are a gate, and what it gates."""
    activation: str | None


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    for branch, residual in [*sums_in(value), (value, None)]:
        if epilogue := _epilogue(branch, lifter):
            (products, activation), dtype = epilogue, epilogue.products[0].output.tensor.dtype
            if (residual and not fits_in(residual, dtype)) or not lifter.is_needed_only_as(value, dtype):
                continue
            keywords: dict[str, Any] = {"activation": activation} if activation else {}
            keywords |= {"gated": True} if len(products) == 2 else {}
            keywords |= {"residual": lifter.rows(residual, dtype)} if residual else {}
            term = projection(products, lifter, value.number, keywords)
            if term.step and (activation or len(products) == 2):
                name, place = "gated_activation" if len(products) == 2 else "activation", products[0].weight.path
                term.step.recognised.append(Recognised(name, place, branch.op.module if branch.op else ""))
            return term
    return None


def product_at(value: TracedValue) -> WeightProduct | None:
    op, bias = value.op, None
    if op is None or op.name not in ("linear", "mm", "bmm", "addmm"):
        return None
    if op.name == "linear":
        given = dict(zip(("input", "weight", "bias"), op.args, strict=False)) | op.kwargs
        x, weight, bias, matrix = given["input"], given["weight"], given.get("bias"), given["weight"].tensor
    else:
        *biases, x, weight = op.args
        bias, matrix = next(iter(biases), None), weight.tensor.mT
        if op.kwargs or (op.name == "bmm" and len(matrix) > 1 and matrix.stride(0)):
            return None
        matrix = matrix[0] if op.name == "bmm" else matrix
    view, shift = _view_of(weight, matrix), bias and _view_of(bias, bias.tensor)
    if x.is_fixed or not view or matrix.dim() != 2 or (bias and not (shift and bias.tensor.stride() == (1,))):
        return None
    is_alike = all(each.tensor.dtype == value.tensor.dtype for each in op.inputs)
    return WeightProduct(value, x, view, shift) if is_alike and value.tensor.dtype in KERNEL_DTYPES else None


def projection(products: Sequence[WeightProduct], lifter: Lifter, number: int, keywords: dict[str, Any]) -> Term:
    """One step for up to three products of one input. It takes in that input's norm, if only products read it."""
    x, dtype = rows_behind(products[0].input), products[0].output.tensor.dtype
    if len(products) > 3 or any(rows_behind(each.input) is not x for each in products):
        raise Unexplained("its projections are not of one input")
    recognised = [Recognised("linear", y.weight.path, y.output.op.module if y.output.op else "") for y in products]
    is_only_projected = all(op.outputs and product_at(op.outputs[0]) for op in readers_of(x))
    if is_only_projected and (norm := find_norm(x, lifter)) and norm.dtype == dtype:
        x, keywords = norm.input, {"norm": norm.as_argument()} | keywords
        recognised.append(norm.recognised(lifter))
    rows, tensor = lifter.rows(x, dtype), products[0].input.tensor
    weights, biases = [y.weight.expression for y in products], [y.bias and y.bias.expression for y in products]
    # With many rows a CPU still gains by widening a narrow type, and a GPU by making fewer passes.
    is_fused = bool(keywords.keys() - {"residual"}) or len(products) > 1
    gains = rows_in(tensor) <= FEW_ROWS or (dtype != torch.float32 if tensor.is_cpu else is_fused)
    step = ProgramStep("linear", (rows, weights, biases), keywords, number, recognised, gains, takes_counter=True)
    step.has_knobs = rows_in(tensor) <= FEW_ROWS
    width = sum(len(each.weight.rows) for each in (products[:1] if keywords.get("gated") else products))
    return Term(step, "", (*rows.shape[:-1], width), dtype)


def _view_of(value: TracedValue, tensor: torch.Tensor) -> WeightView | None:
    """`tensor` is the value with its output features first."""
    while value.op and getattr(value.op.function, "is_view", False):
        value = value.op.inputs[0]
    if value.path is None or not value.is_fixed or not 0 < value.tensor.dim() == tensor.dim() <= 2:
        return None
    for suffix, whole in [("", value.tensor), (".T", value.tensor.t())]:
        pairs = zip(tensor.shape, tensor.stride(), whole.stride(), strict=True)
        if whole.shape[1:] == tensor.shape[1:] and all(size == 1 or one == other for size, one, other in pairs):
            start, rest = divmod(int(tensor.storage_offset() - whole.storage_offset()), whole.stride(0) or 1)
            return None if rest else WeightView(value.path, suffix, range(start, start + len(tensor)), len(whole))
    return None


def _epilogue(value: TracedValue, lifter: Lifter) -> _Epilogue | None:
    def passes(op: TracedOp) -> bool:
        return is_pointwise(op) or keeps_rows(op) or op.name in (*_COLUMN_VIEWS, "scalar_tensor", "lift_fresh")

    region = region_above([value], lambda each: each.op and not passes(each.op))
    products = [found for each in region.inputs if (found := product_at(each))]
    vectors = [each for each in region.inputs if each.is_fixed and each.op is None]
    if not 0 < len(products) <= 2 or len(products) + len(vectors) < len(region.inputs):
        return None
    inner = [*(each.output for each in products), *(x for op in region.ops for x in op.outputs if not x.is_fixed)]
    if any(user not in region.ops for each in inner if each is not value for user in each.users):
        return None  # The products would be needed again.
    if all(map(keeps_rows, region.ops)):
        return _Epilogue(products, None)
    given = {each: 3 * drawn for each, drawn in random_like(region.inputs).items()}
    wanted = first_rows(replay([value], given)[0])
    for parts, outputs in _readings(products, vectors, given, wanted.shape[-1]):
        for name, activation in ACTIVATIONS.items():
            if are_close(activation(outputs[0]) * (outputs[1] if len(parts) == 2 else 1), wanted):
                return _Epilogue(parts, name)
    if value.op and not all(keeps_rows(op) or op.name in ("mul", "div", "add", *_COLUMN_VIEWS) for op in region.ops):
        known = ", ".join(filter(None, ACTIVATIONS))
        lifter.refuse("activation", value.op.module, f"what follows the product is none of {known}, gated or not")
    return None


def _readings(
    products: list[WeightProduct], vectors: list[TracedValue], given: dict[TracedValue, torch.Tensor], width: int
) -> Iterator[tuple[list[WeightProduct], list[torch.Tensor]]]:
    """Each way to take them as one product, or as a gate and what it gates, with their random outputs."""
    unbiased = [at for at, each in enumerate(products) if each.bias is None]
    for places in itertools.permutations(unbiased, len(vectors)):
        parts, outputs = [*products], [first_rows(given[each.output]) for each in products]
        for at, vector in zip(places, vectors, strict=True):
            if vector.tensor.shape != outputs[at].shape[1:] or vector.tensor.dtype != parts[at].output.tensor.dtype:
                break
            bias = _view_of(vector, vector.tensor) if vector.tensor.is_contiguous() else None
            parts[at], outputs[at] = parts[at]._replace(bias=bias), outputs[at] + (given[vector] if bias else torch.nan)
        else:
            if len(parts) == 1 and outputs[0].shape[1] == 2 * width:
                parts, outputs = [parts[0].half(0), parts[0].half(1)], [*outputs[0].chunk(2, 1)]
            if all(each.shape[1] == width for each in outputs):
                yield from [(parts, outputs), (parts[::-1], outputs[::-1])][: len(parts)]
