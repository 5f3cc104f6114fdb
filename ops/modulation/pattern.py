"""Finds a norm or a residual whose tokens are scaled, shifted or gated by vectors of their sample."""

import itertools
from typing import Any

from ..matching.lifting import Lifter, term_like
from ..matching.regions import KERNEL_DTYPES, are_close, is_pointwise, random_like, replay, sums_in
from ..matching.steps import ProgramStep, Term
from ..matching.trace import TracedValue
from ..norm.pattern import find_norm
from .reference import Modulation, modulated


def match(value: TracedValue, lifter: Lifter) -> Term | None:
    if value.tensor.dim() != 3 or value.tensor.shape[1] == 1 or value.tensor.dtype not in KERNEL_DTYPES:
        return None
    if gated := _gated_sum(value):
        return term_like(value, _step(value, None, gated, lifter), "[1]")
    normed, vectors = _behind_vectors(value)
    if not vectors or not (norm := find_norm(normed, lifter)) or norm.dtype != value.tensor.dtype:
        return None
    if norm.input.tensor.dtype != norm.dtype or not (how := _fitted(value, normed, vectors)):
        return None
    scale, shift = (each and lifter.exact(each) for each in how[1:3])
    how = how._replace(norm=norm.as_argument(), scale=scale, shift=shift)
    # Whatever else reads the sum comes later, and may have made a step for it already.
    gated = None if lifter.has_explained(norm.input) else _gated_sum(norm.input)
    step = _step(value, how, gated or {"x": norm.input}, lifter)
    step.recognised = [own := norm.recognised(lifter), own._replace(operator="modulation")]
    if gated and all(op in norm.region.ops or op.number > value.number for op in norm.input.users):
        lifter.provided[norm.input] = term_like(norm.input, step, "[1]")
    return term_like(value, step, "[0]")


def _step(value: TracedValue, how: Modulation | None, given: dict[str, TracedValue], lifter: Lifter) -> ProgramStep:
    """The branch is explained first, since a norm in it may provide the residual."""
    terms = {name: lifter.exact(each) for name, each in given.items()}
    return ProgramStep("modulation", (terms.pop("x"), how), terms, value.number, gains=value.tensor.is_cuda)


def _is_vector(each: TracedValue, value: TracedValue) -> bool:
    batch, _, width = value.tensor.shape
    return each.tensor.shape == (batch, 1, width) and each.tensor.dtype == value.tensor.dtype and not each.is_fixed


def _behind_vectors(value: TracedValue) -> tuple[TracedValue, list[TracedValue]]:
    """Goes back through pointwise operators whose other inputs are vectors of the sample. Returns those too."""
    tokens, vectors = value, []
    while tokens.op and is_pointwise(tokens.op) and (tokens is value or len(tokens.users) == 1):
        own = [each for each in tokens.op.inputs if _is_vector(each, value)]
        others = [each for each in tokens.op.inputs if each not in own]
        if not own or [(x.tensor.shape, x.tensor.dtype) for x in others] != [(value.tensor.shape, value.tensor.dtype)]:
            break
        tokens, vectors = others[0], vectors + own
    return tokens, vectors


def _gated_sum(value: TracedValue) -> dict[str, TracedValue] | None:
    for product, residual in sums_in(value) if value.tensor.dim() == 3 else ():
        branch, vectors = _behind_vectors(product)
        is_alike = residual.tensor.dtype == product.tensor.dtype == value.tensor.dtype
        if is_alike and len(vectors) == 1 and product.op and product.op.name == "mul" and len(product.users) == 1:
            return {"x": branch, "gate": vectors[0], "residual": residual}
    return None


def _fitted(value: TracedValue, normed: TracedValue, vectors: list[TracedValue]) -> Any:
    """A `Modulation` of traced values. It looks behind a vector first, since `1 + scale` need not be a step."""
    if len(vectors) > 2:
        return None
    behind = [x.op.inputs[0] if x.op and is_pointwise(x.op) and len(x.op.inputs) == 1 else x for x in vectors]
    for own in itertools.product(*zip(behind, vectors, strict=True)):
        given: dict[Any, Any] = random_like([normed, *own])
        wanted = replay([value], given)[0]
        for (scale, shift), offset in itertools.product(itertools.permutations([*own, None][:2]), (0.0, 1.0)):
            drawn: Any = (None, given.get(scale), given.get(shift), offset)
            if all(_is_vector(x, value) for x in own) and are_close(
                modulated(given[normed], Modulation(*drawn)), wanted
            ):
                return Modulation._make((None, scale, shift, offset))
    return None
