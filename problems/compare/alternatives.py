"""Decides whether elements outside the bound come from a step that rounding could have decided the other way.

A step is an operator whose result jumps, such as a cast or a top-k: see `steps.py`. The fp64 run is repeated in trials,
each with a `Perturbation` of the steps' operands. For example, if two experts' scores nearly tie, some trials route a
token to one and some to the other. A candidate passes if that token's output matches either, but not if it mixes
elements of both.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from ...runtime.tensors.compare import Bound
from ...runtime.tensors.kinds import is_narrow_float
from .elements import Target, count_true, wrong_elements
from .perturbations import Perturbation

PerturbedResults = Callable[[Perturbation], dict[str, torch.Tensor] | None]

_ALL_WATCHED = 2**22
_DECISIVE_TRIALS, _FRUITLESS_TRIALS, _MOST_TRIALS = 8, 48, 256
_TRIALS_TO_GROUP = 40
_MOST_SECONDS = 30
_MOVED = 3
"""A trial has moved an element that lies so many bounds from the centre. A candidate may be one bound from a trial."""


class Outcomes:
    """The values that one result took in the trials: at its wrong elements, and at a sample of the others."""

    def __init__(self, got: torch.Tensor, target: Target, centre: torch.Tensor) -> None:
        """`centre` is the result when every step goes as exact arithmetic has it."""
        wrong = wrong_elements(got, target).reshape(-1)
        watched = wrong.clone()
        watched[:: (got.numel() // _ALL_WATCHED) | 1] = True
        self._places, self._shape, self._bound = watched.nonzero().flatten(), got.shape, target.bound
        self._is_continuous = target.bound != Bound(0, 0)
        self._got, self._centre = self._values(got), self._values(centre)
        self._slack = self._centre.abs().nan_to_num(0, 0).mul_(target.bound.rtol).add_(target.bound.atol)
        self._unmatched = self._values(wrong.reshape(got.shape), parts=got.is_complex()).bool()
        self._unmatched &= ~self._near(self._got, self._centre)
        self.begin(rankings=False)

    def begin(self, *, rankings: bool) -> None:
        if rankings:
            # Whatever the other steps can do to an element, they can do after any ranking.
            self._unmatched = self.unexplained()
            self._slack = self._slack + (self._high - self._low).nan_to_num(0, 0)
        self._rankings, self._trials, self._is_monotone = rankings, 0, True
        self._low, self._high, self._last = self._centre.clone(), self._centre.clone(), self._centre
        self._repeats, self._moves, self._pattern = (torch.zeros_like(self._centre, dtype=torch.long) for _ in range(3))
        self._realistic_errors: list[torch.Tensor] = []

    def add(self, perturbation: Perturbation, result: torch.Tensor | None) -> None:
        if result is None or result.shape != self._shape:
            return
        values = self._values(result)
        self._trials += 1
        self._unmatched &= ~self._near(self._got, values)
        if not perturbation.direction:
            self._is_monotone &= not bool(self._outside(values, self._slack / 16).any())
        self._low, self._high = self._low.fmin(values), self._high.fmax(values)
        self._repeats += values == self._last
        moved = ~self._near(values, self._centre, _MOVED)
        self._moves += moved
        self._pattern = self._pattern * 0x5DEECE66D + moved
        self._last = values
        if perturbation.is_realistic:
            self._realistic_errors.append((values - self._centre).nan_to_num(0, 0, 0).square().mean())

    def unexplained(self) -> torch.Tensor:
        """Marks the wrong elements that no trial accounts for.

        Many small choices add up to more outcomes than any number of trials would meet, so there it is enough to lie in
        the trials' range.
        """
        if not self._rankings and self._is_monotone:
            return self._unmatched & self._outside(self._got, self._slack)
        is_sum = self._repeats <= self._trials // 8 if self._rankings else self._high > self._low
        if not self._realistic_errors or (self._rankings and (self._trials < 24 or not self._is_continuous)):
            return self._unmatched
        in_range = is_sum & ~self._outside(self._got, self._slack + self._high - self._low)
        return self._unmatched & ~in_range if self._is_as_close_as_trials(in_range) else self._unmatched

    def is_hopeless(self) -> bool:
        """Whether more trials are pointless: none has moved a wrong element, though the first two cross every edge in
        reach.
        """
        stuck = count_true(self._unmatched & ~(self._high > self._low))
        is_still = stuck > 64 and not bool((self._high > self._low).any())
        is_mostly_stuck = stuck > len(self._got) // 4 > 64
        return stuck > 0 and self._trials >= (2 if is_still or is_mostly_stuck else _DECISIVE_TRIALS)

    def mixes_choices(self) -> bool:
        """Whether the candidate mixes both outcomes of one choice.

        Elements that moved in the very same trials depend on one choice, so a right kernel moves all of them or none.
        Where three values tie, the outcome that it took also shifts those of the third, though not as far.
        """
        often = (self._moves >= 8) & (self._moves <= self._trials - 8)
        _, group, sizes = self._pattern[often].unique(return_inverse=True, return_counts=True)

        def has(marks: torch.Tensor) -> torch.Tensor:
            return torch.zeros_like(sizes).index_add_(0, group, marks[often].long()) > 0

        touched = has(~self._near(self._got, self._centre, _MOVED + 1)) & (sizes > 1)
        return count_true(touched & has(self._near(self._got, self._centre))) > 0.1 * count_true(touched)

    def _is_as_close_as_trials(self, in_range: torch.Tensor) -> bool:
        """Whether the candidate's mean square error is like that of the realistic trials.

        A range alone is too wide where choices touch most elements.
        """
        if count_true(in_range) < max(1024, len(in_range) // 2) or not bool(sum(self._realistic_errors) > 0):
            return True
        spread = (self._got - self._centre).where(in_range, 0).square().mean()
        return bool(
            spread <= 3 * sum(self._realistic_errors) / len(self._realistic_errors) + self._slack.square().mean() / 16
        )

    def _values(self, tensor: torch.Tensor, *, parts: bool = False) -> torch.Tensor:
        values = (tensor.float() if is_narrow_float(tensor.dtype) else tensor).reshape(-1)[self._places]
        values = torch.view_as_real(values).flatten() if values.is_complex() else values
        return (values.repeat_interleave(2) if parts else values).double()

    def _near(self, one: torch.Tensor, other: torch.Tensor, times: float = 1) -> torch.Tensor:
        slack = self._slack + (other.abs() - self._centre.abs()).nan_to_num(0, 0, 0).clamp_min(0) * self._bound.rtol
        return ((one - other).abs() <= times * slack) | (one == other) | (one.isnan() & other.isnan())

    def _outside(self, values: torch.Tensor, slack: torch.Tensor) -> torch.Tensor:
        return ~((values >= self._low - slack) & (values <= self._high + slack)) & ~self._near(values, self._centre, 0)


def steps_explain(
    got: dict[str, torch.Tensor], targets: dict[str, Target], run: PerturbedResults, *, rankings: bool, thorough: bool
) -> bool:
    """Whether other outcomes of the steps explain the wrong elements of the results in `got`.

    Only if `thorough` must the choices also agree with each other.
    """
    if (centre := run(Perturbation())) is None:
        return False
    centre = {
        path: x if (x := centre.get(path)) is not None and x.shape == got[path].shape else targets[path].truth
        for path in got
    }
    if not any(
        wrong_elements(got[path], replace(targets[path], native=x, truth=x)).any() for path, x in centre.items()
    ):
        return True
    outcomes = {path: Outcomes(got[path], targets[path], centre[path]) for path in got}
    deadline = time.monotonic() + _MOST_SECONDS
    if _search(outcomes, run, rankings=False, fewest=2, deadline=deadline):
        return True
    if not rankings:
        return False
    for each in outcomes.values():
        each.begin(rankings=True)
    found = _search(
        outcomes, run, rankings=True, fewest=_TRIALS_TO_GROUP if thorough else 1, deadline=deadline + _MOST_SECONDS
    )
    return found and not (thorough and any(each.mixes_choices() for each in outcomes.values()))


def _search(
    outcomes: dict[str, Outcomes], run: PerturbedResults, *, rankings: bool, fewest: int, deadline: float
) -> bool:
    least_left, last_progress, left = None, 0, 1
    for number in range(1, _MOST_TRIALS):
        if (results := run(perturbation := Perturbation(number, rankings))) is None:
            break
        for path, each in outcomes.items():
            each.add(perturbation, results.get(path))
        left = sum(count_true(each.unexplained()) for each in outcomes.values())
        if least_left is None or left < 0.9 * least_left:
            least_left, last_progress = left, number
        if (not left and number >= fewest) or time.monotonic() > deadline:
            break
        if left and (number - last_progress > _FRUITLESS_TRIALS or any(x.is_hopeless() for x in outcomes.values())):
            break
    return not left
