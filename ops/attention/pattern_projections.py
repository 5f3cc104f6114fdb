"""Makes the row of queries, keys and values that decode attention reads, with the norms that its kernel does not do."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..linear.pattern import WeightProduct, projection
from ..matching.lifting import Lifter
from ..matching.steps import ProgramStep, Term
from ..norm.pattern import FoundNorm
from ..norm.reference import norm


class Projections(NamedTuple):
    products: list[WeightProduct]
    norms: Mapping[int, FoundNorm]
    """By the place of their product. OLMo 2 has one over all query heads, and Gemma 4 one of each value head."""

    def row_from(self, given: Mapping[Any, torch.Tensor]) -> torch.Tensor:
        """With these tensors for the products' outputs and the norms' weights."""
        parts = [given[each.output] for each in self.products]
        for at, found in self.norms.items():
            rows = parts[at].reshape(-1, _width_of(found))
            parts[at] = norm(rows, found.with_weights(given.get))[0].reshape(parts[at].shape)
        return torch.cat([each.reshape(-1, each.shape[-1]) for each in parts], -1)

    def term(self, lifter: Lifter, reader: int) -> Term:
        """Its steps come before the one whose number is `reader`."""
        whole = projection(self.products, lifter, max(each.output.number for each in self.products), {})
        if not self.norms:
            return whole
        parts, start = [], 0
        for at, width in enumerate(len(each.weight.rows) for each in self.products):
            part, start = whole.then(f"[..., {start}:{start + width}]"), start + width
            if found := self.norms.get(at):
                arguments = part.then(f".unflatten(-1, (-1, {_width_of(found)}))"), found.as_argument()
                step = ProgramStep("norm", arguments, {}, reader - 2, [found.recognised(lifter)])
                part = Term(step, "[0].flatten(-2)", part.shape, part.dtype)
            parts.append(part)
        return Term(ProgramStep("torch.cat", (parts, -1), {}, reader - 1), "", whole.shape, whole.dtype)


def _width_of(found: FoundNorm) -> int:
    return found.input.tensor.shape[-1]
