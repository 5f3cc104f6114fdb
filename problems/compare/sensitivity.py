"""Finds the few elements at which the reference errs far more than elsewhere, as in a model's massive channels.

One run shows one draw of each element's rounding error, which may be small by luck. Runs on inputs that differ in
their last bit show further draws.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from ...runtime.tensors.compare import sample
from ...runtime.tensors.kinds import is_wide_float
from ...runtime.tensors.memory import writable
from ...runtime.tensors.tree import clone_tensors
from ..findings import OutputError
from ..task import Inputs, Model
from ..tensors.contents import input_tensors
from .elements import Target, count_true, wrong_elements

Results = dict[str, torch.Tensor]
NearbyRuns = Callable[[int], tuple[Results, list[Results]] | None]
"""For the inputs of this number: the truth, and the results of the runs that round."""

_ALLOWED = 4
"""Times the reference's own error, as in the bound."""
_AS_ACCURATE = 2
_HOPELESS = 32
_FEWEST_RUNS, _MOST_RUNS, _MOST_SECONDS = 3, 16, 30
_MOST_WATCHED = 2**22


def nearby_inputs(inputs: Inputs, seed: int) -> Inputs:
    moved = clone_tensors(inputs)
    for number, tensor in enumerate(input_tensors(moved).values()):
        _move_last_bit(tensor, seed + number)
    return moved


@contextmanager
def nearby_first_weight(model: Model, copies: Sequence[Model], seed: int) -> Iterator[None]:
    """Changes the last bits of the first weight, alike in a model and its fp64 copies.

    Where the inputs are tokens, the values come from that weight.
    """
    first = (next(x.parameters(), None) for x in (model, *copies) if isinstance(x, torch.nn.Module))
    weights = [writable(x.data) for x in first if x is not None and x.layout == torch.strided]
    saved = [x.clone() for x in weights[:1]]
    try:
        for weight in weights[:1]:
            _move_last_bit(weight, seed)
        for weight in weights[1:]:
            weight.copy_(weights[0])
        yield
    finally:
        for weight in weights:
            weight.copy_(saved[0])


def _move_last_bit(tensor: torch.Tensor, seed: int) -> None:
    """Half of the elements go one step nearer to zero. Masks and other whole numbers stay as they are."""
    if tensor.is_floating_point() and is_wide_float(tensor.dtype) and tensor.layout == torch.strided:
        values, generator = writable(tensor.detach()), torch.Generator(tensor.device).manual_seed(seed % 2**63)
        if not values.equal(values.round()):
            chosen = torch.empty_like(values, dtype=torch.bool).bernoulli_(generator=generator)
            values.copy_((values * (1 - torch.finfo(values.dtype).eps)).where(chosen, values))


def excused_by_rounding(got: Results, targets: dict[str, Target], run: NearbyRuns, *, has_steps: bool) -> Results:
    """Marks the wrong elements that are within four times the reference's own error at that very element.

    Only a few of a result can be, and only if it is about as accurate as the reference on the whole. So a fault that
    touches many elements is held to the bound. With `has_steps`, those that are left may yet be explained.
    """
    wrong = {path: wrong_elements(tensor, targets[path]) for path, tensor in got.items()}
    if any(count_true(mask) > (_MOST_WATCHED if has_steps else _few_of(mask)) for mask in wrong.values()):
        return {}
    errors = {path: (got[path][mask] - targets[path].truth[mask]).abs() for path, mask in wrong.items()}
    own = {path: torch.zeros_like(error) for path, error in errors.items()}
    for number, truths, rounded in _each_run(run):
        for path, mask in wrong.items():
            alike = [x[path] for x in rounded if path in x.keys() & truths and x[path].shape == mask.shape]
            if not alike or truths[path].shape != mask.shape:
                continue
            if number == 1:
                usual = max(_usual_error(result, truths[path]) for result in alike)
                if _usual_error(got[path], targets[path].truth) > _AS_ACCURATE * usual:
                    return {}
            for result in alike:
                own[path] = own[path].maximum((result[mask] - truths[path][mask]).abs().nan_to_num(0, 0))
        del truths, rounded
        hopeless = not has_steps and number >= _FEWEST_RUNS and not _all_within(errors, own, _HOPELESS)
        if hopeless or _all_within(errors, own, _ALLOWED):
            break
    excused = {path: mask.masked_scatter(mask, errors[path] <= _ALLOWED * own[path]) for path, mask in wrong.items()}
    return {path: mask for path, mask in excused.items() if 0 < count_true(mask) <= _few_of(mask)}


def tips_as_far(errors: Sequence[OutputError], run: NearbyRuns) -> bool:
    """Whether the reference's own rounding, on nearby inputs, puts about as many elements about as far off.

    A saturated softmax tips one way or the other at a near-tie. In a call of one row that spoils the whole result.
    """
    left = list(errors)
    for _, truths, rounded in _each_run(run):
        for results in rounded:
            left = [x for x in left if not _errs_like(x, results.get(x.output), truths.get(x.output))]
        if not left:
            return True
    return False


def _each_run(run: NearbyRuns) -> Iterator[tuple[int, Results, list[Results]]]:
    """Each nearby run's number and results, until the reference fails or the runs or the seconds are used up."""
    deadline = time.monotonic() + _MOST_SECONDS
    for number in range(1, _MOST_RUNS + 1):
        if time.monotonic() > deadline or (found := run(number)) is None:
            return
        yield number, *found
        del found  # The next run needs the memory.


def _errs_like(error: OutputError, result: torch.Tensor | None, truth: torch.Tensor | None) -> bool:
    if result is None or truth is None or result.shape != truth.shape:
        return False
    own = (result - truth).abs().nan_to_num_(0, 0)
    return _ALLOWED * own.max().item() >= error.error and 2 * count_true(own > error.bound) >= error.wrong


def _usual_error(result: torch.Tensor, truth: torch.Tensor) -> float:
    """The median, over the elements that are not exact."""
    errors = (sample(result) - sample(truth)).abs()
    errors = errors[errors > 0]
    return errors.median().item() if errors.numel() else 0.0


def _few_of(mask: torch.Tensor) -> int:
    return max(mask.numel() // 100, 2)


def _all_within(errors: Results, own: Results, times: int) -> bool:
    return all(bool((error <= times * own[path]).all()) for path, error in errors.items())
