"""An fp64 run in which each step's operand is perturbed within its own bound, so that the step may go the other way."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from ...runtime.tensors.compare import EXACT, Bound
from .bounds import operand_bound
from .native import NativeResult
from .precise import Operation, PreciseRun
from .steps import Choice, StepCall, leaves_ties_open

_SCALES = (1, 1 / 8, 1, 1 / 3, 1, 1 / 32)
_EXCHANGES = [((0,), (1,)), ((1,), (0,)), ((1,), (1,)), ((0,), (2,)), ((2,), (0,)), ((0, 1), (0, 1)), ((1,), (2,))]
_EXCHANGES += [((2,), (1,)), ((0,), (3,)), ((3,), (0,))]
"""Which values leave a top-k and which enter it, each counted from its edge. Chance would seldom meet these."""


@dataclass(frozen=True)
class Perturbation:
    """How one trial moves the operands.

    Number 0 moves nothing. 1 and 2 cross every edge within reach, upwards and downwards. The rest are random.
    """

    number: int = 0
    rankings: bool = False
    """Whether sorts and their kin are moved too, or only the steps that take one element at a time."""

    @property
    def direction(self) -> Literal[-1, 0, 1]:
        return 1 if self.number == 1 else -1 if self.number == 2 else 0

    @property
    def scale(self) -> float:
        """The share of the bound. A kernel errs by much less than its bound, and so crosses few of the edges."""
        return _SCALES[(self.number - 3) % len(_SCALES)] if self.number > 2 else min(self.number, 1)

    @property
    def exchange(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        """The first random trials of the full scale make these in a top-k."""
        place, is_other = divmod(self.number - 3, 2)
        return _EXCHANGES[place] if not is_other and 0 <= place < len(_EXCHANGES) else None

    @property
    def is_realistic(self) -> bool:
        """Whether it is about as large as the reference's own rounding."""
        return self.scale == _SCALES[1]


@dataclass
class Leeway:
    """How the steps of one call may go."""

    native: NativeResult
    answer: dict[str, torch.Tensor] = field(default_factory=dict)
    """The candidate's version of some results. Where one is a ranking's, the run takes that order if it is valid."""

    @cached_property
    def bounds(self) -> dict[int, list[Bound | None]]:
        """For each operand of each choice, by the choice's id."""
        floor = self.native.floor(torch.float32)
        return {
            id(choice): [
                operand_bound(runs[1], [runs[0], *runs[2:]], floor) if len(runs) > 1 else None
                for runs in choice.operands
            ]
            for made in self.native.run.choices.by_name.values()
            for choice in made
        }

    def proposal(self, choice: Choice, dim: int) -> torch.Tensor | None:
        """The candidate's indices for this ranking, or the first few, if the reference returns them as they are."""
        if (native := choice.decision) is None:
            return None
        for path, result in self.native.tensors.items():
            if result.is_floating_point() or result.is_complex() or not result.numel():
                continue
            is_start = result.ndim == native.ndim > dim and result.shape[dim] < native.shape[dim]
            part = native.narrow(dim, 0, result.shape[dim]) if is_start else native
            if part.numel() == result.numel() and part.flatten().equal(result.flatten().long().to(part.device)):
                return self.answer.get(path, result).reshape(part.shape).long().to(part.device)
        return None


class PerturbedRun(PreciseRun):
    def __init__(self, leeway: Leeway, perturbation: Perturbation, seed: int) -> None:
        super().__init__(leeway.native)
        self._leeway, self._bounds, self._perturbation, self._seed = leeway, leeway.bounds, perturbation, seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def take_step(self, step: StepCall, choice: Choice, args: tuple[Any, ...], operation: Operation) -> Any:
        bounds = self._bounds[id(choice)]
        if step.ranking is not None:
            return self._rank(step, choice, args[0], next(iter(bounds), None), operation(args))
        rounded = [(place, bound) for place, bound in zip(step.places, bounds, strict=True) if bound]
        if not rounded or not self._perturbation.scale:
            return operation(args)
        place, bound = rounded[0]
        operand = args[place]
        signs = self._perturbation.direction or (self._random(operand) < 0.5) * 2 - 1
        moved = operand + _reach(operand, bound) * self._perturbation.scale * signs
        if len(rounded) > 1 and step.name in ("gt", "ge", "lt", "le"):
            # Exactly equal, the two are one value, as in `x >= x.max()`.
            moved = moved.where(args[0] != args[1], operand)
        result = operation((*args[:place], moved, *args[place + 1 :]))
        return operand.copy_(result) if result is moved else result

    def _rank(self, step: StepCall, choice: Choice, operand: torch.Tensor, bound: Bound | None, result: Any) -> Any:
        """Overwrites the operator's result with another that is as good."""
        assert step.ranking is not None
        if bound is None and not leaves_ties_open(step):
            return result
        operand, dim = (
            (operand.flatten(), 0) if step.ranking["dim"] is None else (operand, step.ranking["dim"] % operand.ndim)
        )
        values, indices = result if isinstance(result, tuple) else (None, result)
        shape = [-1 if axis == dim else size for axis, size in enumerate(operand.shape)]
        chosen = indices.reshape(shape)
        if (proposal := self._leeway.proposal(choice, dim)) is not None and _fits(proposal, chosen, operand, dim):
            proposal = proposal if proposal.ndim == chosen.ndim else proposal.reshape(shape)
            chosen = _steered(operand, dim, chosen, proposal, bound or EXACT, in_order=step.ranking.get("sorted", True))
        elif self._perturbation.rankings and self._perturbation.scale:
            chosen = self._reordered(step, operand, dim, bound).narrow(
                dim, _first_taken(step, operand.shape[dim]), chosen.shape[dim]
            )
        if proposal is None and not step.ranking.get("sorted", True):
            chosen = self._in_answers_order(operand, dim, chosen)
        indices.copy_(chosen.reshape(indices.shape))
        if values is not None:
            values.copy_(operand.gather(dim, chosen).reshape(values.shape))
        return result

    def _in_answers_order(self, operand: torch.Tensor, dim: int, chosen: torch.Tensor) -> torch.Tensor:
        """An unsorted top-k may come in any order, so it takes that of the candidate's values."""
        for given in self._leeway.answer.values():
            if given.is_floating_point() and given.shape == chosen.shape:
                ascending = chosen.gather(dim, operand.gather(dim, chosen).argsort(dim=dim))
                return ascending.gather(dim, given.double().argsort(dim=dim).argsort(dim=dim))
        return chosen

    def _reordered(self, step: StepCall, operand: torch.Tensor, dim: int, bound: Bound | None) -> torch.Tensor:
        """Every index along `dim`, best first. Two values move, so each gets half of the bound."""
        assert step.ranking is not None
        direction = self._perturbation.direction
        descending = step.name.endswith("max") or bool(step.ranking.get("largest") or step.ranking.get("descending"))
        if bound and step.name == "topk" and (exchange := self._perturbation.exchange):
            beyond = operand.argsort(dim=dim, descending=descending).argsort(dim=dim) - step.ranking["k"]
            moved = beyond.new_tensor([*(-1 - each for each in exchange[0]), *exchange[1]])
            is_favoured = (beyond < 0) ^ torch.isin(beyond, moved)
            operand = operand + _reach(operand, bound) * ((is_favoured == descending).double() - 0.5)
        elif bound:
            # Neighbours in the order move against each other, or else at random.
            odd = operand.argsort(dim=dim).argsort(dim=dim) % 2 if direction else self._random(operand)
            operand = operand + _reach(operand, bound) * self._perturbation.scale * (odd - 0.5) * (direction or 1)
        if direction == 1 or not leaves_ties_open(step):
            return operand.argsort(dim=dim, descending=descending, stable=True)
        shuffle = self._random(operand).argsort(dim=dim)
        shuffle = shuffle.sort(dim=dim, descending=True).values if direction else shuffle
        return shuffle.gather(dim, operand.gather(dim, shuffle).argsort(dim=dim, descending=descending, stable=True))

    def _random(self, like: torch.Tensor) -> torch.Tensor:
        if like.device not in self._generators:
            seed = hash((self._seed, self._perturbation.number, self._perturbation.rankings)) % 2**63
            self._generators[like.device] = torch.Generator(like.device).manual_seed(seed)
        return torch.rand(like.shape, generator=self._generators[like.device], device=like.device)


def _reach(operand: torch.Tensor, bound: Bound) -> torch.Tensor:
    """How far each element may move.

    An exact zero or an infinity stays: a mask or a ReLU put it there, not rounding.
    """
    reach = operand.abs().double().mul_(bound.rtol).add_(bound.atol)
    return reach.where(operand.isfinite() & (operand != 0), 0)


def _first_taken(step: StepCall, length: int) -> int:
    return {"kthvalue": (step.ranking or {}).get("k", 1) - 1, "median": (length - 1) // 2}.get(step.name, 0)


def _fits(proposal: torch.Tensor, chosen: torch.Tensor, operand: torch.Tensor, dim: int) -> bool:
    rows = math.prod(operand.shape) // operand.shape[dim]
    is_start_of_sort = chosen.shape == operand.shape and proposal.ndim == operand.ndim
    return proposal.numel() == chosen.numel() or (is_start_of_sort and proposal.numel() == rows * proposal.shape[dim])


def _steered(
    operand: torch.Tensor, dim: int, chosen: torch.Tensor, proposal: torch.Tensor, bound: Bound, *, in_order: bool
) -> torch.Tensor:
    """The proposal, in each row where its indices are distinct and hold values as good as the chosen ones."""
    count, length = proposal.shape[dim], operand.shape[dim]
    inside = proposal.clamp(0, length - 1)
    theirs, ours = (operand.gather(dim, indices.narrow(dim, 0, count)) for indices in (inside, chosen))
    if not in_order:
        theirs, ours = theirs.sort(dim=dim).values, ours.sort(dim=dim).values
    as_good = (theirs == ours) | ((theirs != theirs) & (ours != ours))
    if bound != EXACT:
        as_good |= (theirs - ours).abs() <= _reach(ours, bound)
    distinct = (inside.sort(dim=dim).values.diff(dim=dim) != 0).all(dim=dim, keepdim=True)
    valid = (as_good & (inside == proposal)).all(dim=dim, keepdim=True) & distinct
    if count < chosen.shape[dim]:  # The rest of a sort keep their order.
        ranks = chosen.argsort(dim=dim) + count
        places = torch.ones_like(inside).cumsum(dim) - 1
        inside = ranks.scatter(dim, inside, places).argsort(dim=dim)
    return inside.where(valid, chosen)
