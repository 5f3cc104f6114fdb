"""The whole-model check. It runs in a process that holds the plain model, and never a kernel.

The plain model follows the transcript that is to be checked, once as it is and once in a higher precision. The second
run is the truth, and the first shows how far from it rounding leads.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ...problems.compare.native import NativeRun, RandomCall
from ...problems.compare.wide_attention import WideAttention
from ...problems.tensors.seeds import generator_state
from .backward import BACKWARD
from .distances import (
    Distance,
    Key,
    Spread,
    agreement,
    bounds_of,
    distances_between,
    excesses,
    few_numbered,
    floors_of,
    form_difference,
    why_it_cannot_tell,
)
from .messages import Agreement
from .ties import ChoiceLog, NearTie, TieTrial, near_ties, search_ties
from .transcript import Around, Diverged, Outputs, Returned, Transcript
from .truth import WideCalls, half_type_of

Follow = Callable[[int, Around | None, Callable[[int, Returned], Outputs] | None], Transcript]
"""Runs the workload with a seed, a way to make its calls, and the outputs to go on with."""

_THOROUGH_CHECKS = 2
"""Then the narrowest of their bounds is known, and a transcript well within that of eager's own needs no truth."""
_FURTHER_SEEDS, _ANY = 4, Spread(math.inf, math.inf, math.inf, math.inf)
_UNRELATED = 0.9
"""No run goes on with an output that is this far off: it might trip an assertion on the GPU."""


class WholeModelCheck:
    def __init__(self, model: torch.nn.Module, device: torch.device, run: Follow) -> None:
        self._model, self._device, self._run = model, device, run
        self._narrowest: dict[Key, Spread] = {}
        self._thorough_checks = 0
        self._widens_all_weights = False
        self._attention = WideAttention(half_type_of(model))

    def compare(self, got: Transcript, own: Transcript, seed: int, *, thorough: bool = False) -> Agreement:
        """`own` is the plain model's, for the same seed."""
        if not thorough and self._is_plainly_right(got, own):
            return Agreement()
        try:
            eager, draws = self._eager_following(got, seed)
            truth = self._truth_following(got, seed, draws)
        except Diverged as divergence:
            return Agreement(fault=str(divergence))
        bounds = bounds_of(eager, truth)
        found, few = agreement(got, truth, bounds), few_numbered(eager)
        if found.fault and few and not agreement(got, truth, bounds | dict.fromkeys(few, _ANY)).fault:
            bounds = self._over_further_seeds(bounds, few, seed, draws)
            found = agreement(got, truth, bounds)
        if found.fault and self._attention.has_filled_rows:
            with_zeros = agreement(got, self._truth_following(got, seed, draws, attention=WideAttention()), bounds)
            found = found if with_zeros.fault else with_zeros
        if found.fault:
            found = self._with_its_ties(got, seed, draws, bounds) or found
        if not found.fault and (reason := why_it_cannot_tell(truth, bounds)):
            return found.model_copy(update={"cannot_tell": reason})
        self._thorough_checks += 1
        self._narrowest |= {x: Spread(*map(min, y, self._narrowest.get(x, y))) for x, y in bounds.items()}
        return found

    def unrepeatable(self, first: Transcript, seed: int, *, exactly: bool) -> str | None:
        """What differs when the plain model runs again with that seed. Unless `exactly`, rounding may differ."""
        try:
            again, _ = self._eager_following(first, seed)
        except Diverged as divergence:
            return str(divergence)
        times = 0 if exactly else 4
        floors = floors_of(again).items()
        bounds = {key: Spread(times * x.call, times * x.call, 4 * times * x.element, math.inf) for key, x in floors}
        return agreement(first, again, bounds).fault

    def _over_further_seeds(
        self, bounds: dict[Key, Spread], keys: Iterable[Key], seed: int, draws: bool
    ) -> dict[Key, Spread]:
        """One run shows one draw of eager's error in a loss, which is often far smaller than usual."""
        widest = dict(bounds)
        for other in range(seed + 1, seed + 1 + _FURTHER_SEEDS):
            eager = self._run(other, None, None)
            own = bounds_of(eager, self._truth_following(eager, other, draws))
            widest |= {key: Spread(*map(max, widest[key], own[key])) for key in keys if key in own}
        return widest

    def _with_its_ties(self, got: Transcript, seed: int, draws: bool, bounds: dict[Key, Spread]) -> Agreement | None:
        """Seeks a truth that decides some near-ties the other way, and against which it is within rounding."""
        own = self._run(seed, (eager := ChoiceLog()).around(), lambda number, _: got[number].outputs)
        if not eager.choices:
            return None

        def trial(flipped: list[NearTie]) -> TieTrial:
            truth = self._truth_following(got, seed, draws, log := ChoiceLog(flipped))
            ties = near_ties(eager.choices, log.choices)
            return TieTrial(flipped, agreement(got, truth, bounds), excesses(got, truth, bounds), ties)

        try:
            # Eager's own flips have widened the bounds. With its ties excused, a plan must not get that room as well.
            narrow = bounds_of(own, self._truth_following(got, seed, draws, ChoiceLog(followed=eager.choices)))
            bounds = {key: Spread(*map(min, each, narrow.get(key, each))) for key, each in bounds.items()}
            return search_ties(trial)
        except ProblemError:  # A flip has led the model elsewhere, which is no fault of the workload.
            return None

    def _is_plainly_right(self, got: Transcript, own: Transcript) -> bool:
        """Two right runs round independently, so they lie up to 0.7 of a bound apart."""
        if self._thorough_checks < _THOROUGH_CHECKS or len(got) != len(own):
            return False
        if any(form_difference(*steps, 0) for steps in zip(got, own, strict=True)):
            return False
        found = {key: Spread.of(each) for key, each in distances_between(got, own).items()}
        known = self._narrowest
        return all(
            x in known and all(a <= 0.75 * b for a, b in zip(y, known[x], strict=True)) for x, y in found.items()
        )

    def _eager_following(self, got: Transcript, seed: int) -> tuple[Transcript, bool]:
        """Also whether the model draws random numbers."""
        draws = False

        def noting_draws(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            nonlocal draws
            before, output = generator_state(self._device), forward(*args, **kwargs)
            draws |= generator_state(self._device) != before
            return output

        def checked_outputs(number: int, own: Returned) -> Outputs:
            if number >= len(got):
                raise Diverged("the run makes fewer calls of the model")
            if wrong := form_difference(got[number], own, number) or _gross_error(got[number], own, number):
                raise Diverged(wrong)
            return got[number].outputs

        eager = self._run(seed, noting_draws, checked_outputs)
        checked_outputs(len(eager) - 1, eager[-1])
        if len(eager) != len(got):
            raise Diverged("the run makes more calls of the model")
        return eager, draws

    def _truth_following(
        self,
        got: Transcript,
        seed: int,
        draws: bool,
        log: ChoiceLog | None = None,
        attention: WideAttention | None = None,
    ) -> Transcript:
        def outputs(number: int, own: Returned) -> Outputs:
            if number >= len(got) or _shapes(own) != _shapes(got[number]):
                raise ProblemError(f"In a higher precision, call {number + 1} of the model returns other shapes.")
            return got[number].outputs

        random_calls = self._draws_in(seed, outputs) if draws else []
        while True:
            calls = WideCalls(self._model, random_calls, all_weights=self._widens_all_weights)
            try:
                with calls.applied(attention or self._attention):
                    truth = self._run(seed, log.around(calls) if log else calls, outputs)
            except Exception as error:
                if self._widens_all_weights or log or isinstance(error, torch.OutOfMemoryError):
                    message = f"The model cannot run in a higher precision, which the check needs: {str(error)[:500]}"
                    raise ProblemError(message) from None
                self._widens_all_weights = True
            else:
                outputs(len(truth) - 1, truth[-1])
                return truth

    def _draws_in(self, seed: int, outputs: Callable[[int, Returned], Outputs]) -> list[RandomCall]:
        found: list[RandomCall] = []

        def noting(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            with (native := NativeRun()):
                output = forward(*args, **kwargs)
            found.extend(native.random_calls)
            return output

        self._run(seed, noting, outputs)
        return found


def _gross_error(got: Returned, own: Returned, number: int) -> str | None:
    """A gradient that is zero but for rounding is unrelated in any two runs."""
    for path, tensor in own.outputs.items() if own.caller != BACKWARD else ():
        if isinstance(tensor, torch.Tensor) and (off := Distance.of(got.outputs[path], tensor).typical) > _UNRELATED:
            return f"{path} of step {number + 1} is off by {off:.3g} of its size"
    return None


def _shapes(step: Returned) -> Any:
    return step.caller, {path: getattr(leaf, "shape", None) for path, leaf in step.outputs.items()}
