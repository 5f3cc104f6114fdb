"""Finds the near-ties among a model's discrete choices, such as a router's, and lets a run decide them the other way.

Two experts whose scores differ by less than rounding are both right. If only the plan takes the second, its outputs
are far from the truth's and from eager's, and yet it has no fault.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...problems.tensors.dispatch import named_arguments
from .messages import Agreement
from .transcript import Around

_aten = torch.ops.aten
_CHOOSERS = (_aten.topk.default, _aten.argmax.default, _aten.argmin.default, _aten.max.dim, _aten.min.dim)
_MEDIANS = 6.0
"""Of eager's error in the gap between two scores. For normal errors that is four standard deviations."""
_DEPTH = 2
"""So many scores on each side of the border may be tied."""
_MOST_TRIALS, _MOST_IN_A_STEP = 20, 6
"""Each costs a run of the truth."""
_EXPLAINS = 0.9
"""The plan is taken to have flipped a tie if that leaves at most this share of its step's error."""


class Ranking(NamedTuple):
    step: int
    """The place in the transcript of the call that made it."""
    scores: torch.Tensor
    """A row for each decision. The largest win."""
    winners: int

    def chosen(self) -> torch.Tensor:
        return self.scores.topk(self.winners).indices.sort().values

    def rivals(self) -> torch.Tensor:
        """As [rows, pairs, 2], the columns of a winner and a loser near the border. The first pair is the nearest."""
        ranked = self.scores.topk(min(self.winners + _DEPTH, self.scores.shape[1])).indices
        winners, losers = range(self.winners)[::-1][:_DEPTH], range(self.winners, ranked.shape[1])
        return torch.stack([ranked[:, [*pair]] for pair in itertools.product(winners, losers)], 1)

    def gaps_at(self, rivals: torch.Tensor) -> torch.Tensor:
        return -self.scores.gather(1, rivals.flatten(1)).view_as(rivals).double().diff().squeeze(2)


class NearTie(NamedTuple):
    step: int
    choice: int
    """Its number among the run's."""
    row: int
    columns: tuple[int, ...]


class ChoiceLog(TorchDispatchMode):
    """Notes the choices of one run. In the `flipped` ties, the two scores change places.

    Where it would choose otherwise than the `followed` run did, it takes that run's scores.
    """

    def __init__(self, flipped: Collection[NearTie] = (), followed: Sequence[Ranking] = ()) -> None:
        super().__init__()
        self.choices: list[Ranking] = []
        self._flipped, self._followed, self._step = flipped, followed, -1

    def around(self, inner: Around | None = None) -> Around:
        def call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            self._step += 1
            with self:
                return inner(forward, args, kwargs) if inner else forward(*args, **kwargs)

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CHOOSERS and args[0].is_floating_point() and args[0].dim():
            args = self._scores_for(func, args[0], named_arguments(func, args, kwargs or {})), *args[1:]
        return func(*args, **(kwargs or {}))

    def _scores_for(self, func: Any, scores: torch.Tensor, named: dict[str, Any]) -> torch.Tensor:
        dim, count = named.get("dim", -1 if func is _aten.topk.default else None), named.get("k", 1)
        sign = -1 if "min" in func.__name__ or named.get("largest") is False else 1
        lined_up = scores.flatten() if dim is None else scores.movedim(dim, -1)
        if not 0 < count < lined_up.shape[-1]:
            return scores
        number = len(self.choices)
        ties = [tie for tie in self._flipped if tie.choice == number]
        self.choices.append(choice := Ranking(self._step, sign * lined_up.reshape(-1, lined_up.shape[-1]), count))
        other = self._followed[number] if number < len(self._followed) else None
        if other and other.scores.shape == choice.scores.shape:
            differs = (choice.chosen() != other.chosen()).any(1, keepdim=True)
            changed = sign * torch.where(differs, other.scores.to(scores.dtype), choice.scores)
        elif ties and max(tie.row for tie in ties) < len(choice.scores):
            changed = sign * choice.scores
        else:
            return scores
        for tie in ties:
            changed[tie.row, [*tie.columns]] = changed[tie.row, [*tie.columns][::-1]]
        return changed.reshape(scores.shape) if dim is None else changed.reshape(lined_up.shape).movedim(-1, dim)


def near_ties(eager: list[Ranking], truth: list[Ranking]) -> list[NearTie]:
    """Those whose true gap eager's own rounding could close, the nearest first."""
    errors: dict[Any, list[torch.Tensor]] = {}
    gaps = []
    for number, (own, true) in enumerate(zip(eager, truth, strict=False)):
        if own.scores.shape == true.scores.shape:
            gaps.append((number, true, rivals := true.rivals(), gap := true.gaps_at(rivals)))
            errors.setdefault(_kind(true), []).append((own.gaps_at(rivals) - gap)[:, 0].abs())
    reaches = {kind: _MEDIANS * torch.cat(each).nanmedian() for kind, each in errors.items()}
    found = []
    for number, choice, rivals, gap in gaps:
        is_near = (nearness := gap / reaches[_kind(choice)]) <= 1
        facts = zip(nearness[is_near].tolist(), is_near.nonzero()[:, 0].tolist(), rivals[is_near].tolist(), strict=True)
        found += [(near, NearTie(choice.step, number, row, (*sorted(columns),))) for near, row, columns in facts]
    return [tie for _, tie in sorted(found)]


class TieTrial(NamedTuple):
    """How a transcript compares with the truth that has these ties flipped."""

    flipped: list[NearTie]
    agreement: Agreement
    excesses: list[float]
    """For each step, its error over its bound."""
    ties: list[NearTie]
    """Those of that truth."""


def search_ties(trial: Callable[[list[NearTie]], TieTrial]) -> Agreement | None:
    """Takes the steps that are far off in their order, since a flip also moves all later ones. None if it gives up."""
    best, hopeless, trials = trial([]), set[int](), 0
    while trials < _MOST_TRIALS:
        left = {at: x for at, x in enumerate(best.excesses) if at not in hopeless and x > 1}
        if (step := next((at for at, x in left.items() if x >= max(left.values()) / 4), None)) is None:
            break
        found = []
        for tie in [x for x in best.ties if x.step == step and x not in best.flipped][:_MOST_IN_A_STEP]:
            found.append(last := trial([*best.flipped, tie]))
            if not last.agreement.fault:
                return last.agreement
            if last.excesses[step] <= 1:
                break
        trials += len(found)
        nearest = min(found, key=lambda each: each.excesses[step], default=best)
        if nearest.excesses[step] < _EXPLAINS * best.excesses[step]:
            best = nearest
        else:
            hopeless.add(step)
    return None


def _kind(choice: Ranking) -> tuple[int, int]:
    """A step has too few rows to show its error alone, so like choices are taken together."""
    return choice.scores.shape[1], choice.winners
