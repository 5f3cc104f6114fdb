"""Tries a correct candidate on other signs, scales, spreads and orders of values than the problem declares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from ....problems.compare.oracle import Oracle
from ....problems.task import Case, Inputs
from ....problems.tensors.contents import input_leaves, input_tensors
from ....runtime.tensors.kinds import is_wide_float, same_bits
from ....runtime.tensors.memory import writable
from ....runtime.tensors.tree import clone_tensors
from ...verdict import CoverageStatus
from ..calls import Call
from ..pair import ModelPair
from .batches import Variation, empty_groups, other_padding
from .own_checker import overlooked_errors
from .probing import complaint

_FEWEST_INDICES = 256


def probe_domain(pair: ModelPair, case: Case) -> CoverageStatus:
    context = pair.context
    pair.start(case, afresh=pair.stateful and "fragile_backward" in context.warnings)
    call = context.new_call(case, "domain")
    if pair.skips_reference and (overlooked := overlooked_errors(pair, call)):
        context.warn("loose_bound", f"The problem's checker passes it, but {overlooked}.")
        return "failed"
    variations = _variations(call.inputs, context.new_call(case, "domain").inputs, pair.memory.ranked_dims)
    for name, change, paths, poisoned in variations:
        if paths:
            pair.start_variation(case, name)
            with _without_fixed_bounds(pair.reference.oracle):
                changed = Call(_changed(call.inputs, change, paths), call.seed)
                fault = complaint(pair, changed, "observed" if poisoned else "plain")
            if fault:
                which = f" of {case.name}" if len(context.task.cases) > 1 else ""
                message = f"It is right on the declared inputs{which}, but not {name}. {fault.verdict.feedback}"
                context.warn("narrow_domain", message)
                return "failed"
    return "held"


def _variations(inputs: Inputs, of_another_call: Inputs, ranked_dims: set[int]) -> list[Variation]:
    given = {path: x for path, x in input_tensors(inputs).items() if x.layout == torch.strided and x.numel()}
    single = {path: x for path, x in given.items() if x.numel() == 1}
    many, again = {path: x for path, x in given.items() if path not in single}, input_tensors(of_another_call)
    # A table or mask that is the same in every call has an order that a kernel may rely on.
    drawn = {path: x for path, x in many.items() if path not in again or not same_bits(x, again[path])}
    numbers = [int(x) for x in single.values() if x.dtype in (torch.int32, torch.int64)]
    numbers += [x for x in input_leaves(inputs).values() if type(x) is int]
    return [
        *_other_orders(drawn, ranked_dims),
        *other_padding(many, drawn),
        *empty_groups(many, again, drawn, numbers),
        *_other_spreads(drawn),
        *_other_scales(many),
        *_other_numbers(single),
    ]


@contextmanager
def _without_fixed_bounds(oracle: Oracle) -> Iterator[None]:
    """Sets the problem's fixed tolerances aside, since they are meant for the declared scale."""
    declared, oracle.rules = oracle.rules, replace(oracle.rules, tolerances={})
    try:
        yield
    finally:
        oracle.rules = declared


def _other_numbers(single: dict[str, torch.Tensor]) -> Iterator[Variation]:
    """Varies a one-element tensor: a timestep, a position or a scale.

    An integer goes down, so that it stays a valid index.
    """
    for path, tensor in single.items():
        name = f"with another value of {path}"
        if _is_real(tensor):
            yield Variation(name, lambda x: torch.where(x == 0, 0.25, x * 0.6), [path])
        elif tensor.dtype in (torch.int32, torch.int64, torch.bool):
            yield Variation(name, lambda x: torch.where(x == 0, 1, x.long() // 2).to(x.dtype), [path])


def _other_scales(given: dict[str, torch.Tensor]) -> Iterator[Variation]:
    floats = [path for path, tensor in given.items() if _is_real(tensor)]
    if any(bool(given[path].min() >= 0) for path in floats):
        yield Variation("with negative values among them", lambda tensor: (tensor - tensor.mean()).mul_(4), floats)
        yield Variation("when they are all negative", torch.neg, floats)
    # Between the declared scale and one at which a softmax or a tanh is saturated.
    yield Variation("at 10 times their scale", lambda tensor: tensor * 10, floats)
    yield Variation("at 100 times their scale", lambda tensor: tensor * 100, floats)
    yield Variation("at a hundredth of their scale", lambda tensor: tensor / 100, floats)


def _other_spreads(drawn: dict[str, torch.Tensor]) -> Iterator[Variation]:
    floats = [path for path, tensor in drawn.items() if _is_real(tensor) and not _has_structure(tensor)]
    floats = [path for path in floats if not drawn[path].equal(drawn[path].round())]
    yield Variation("when their values are skewed", _skewed, floats)
    yield Variation("when their values have heavy tails", _heavy_tailed, floats)


def _skewed(tensor: torch.Tensor) -> torch.Tensor:
    """Skews the values.

    Those of one sign keep their range. Others become log-normal, with about the same mean and spread.
    """
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    least, most = values.aminmax()
    if least >= 0 or most <= 0:
        return ((values - least) / (most - least)).nan_to_num_().pow_(4).mul_(most - least).add_(least)
    spread, mean = torch.std_mean(values)
    return ((values - mean) / spread).clamp_(max=5).exp_().sub_(1.65).mul_(spread / 2.16).add_(mean)


def _heavy_tailed(tensor: torch.Tensor) -> torch.Tensor:
    """Adds outliers: one value in a thousand grows a hundredfold, and the others stay about as they are."""
    generator = torch.Generator(tensor.device).manual_seed(tensor.numel())
    shares = torch.rand(tensor.shape, generator=generator, device=tensor.device)
    return tensor * shares.clamp_(min=1e-3).pow_(-2 / 3)


def _other_orders(drawn: dict[str, torch.Tensor], ranked_dims: set[int]) -> Iterator[Variation]:
    floats = [path for path, tensor in drawn.items() if _is_real(tensor) and not _has_structure(tensor)]
    for dim in sorted({-1} | ranked_dims):
        sortable = [path for path in floats if -drawn[path].ndim <= dim]
        yield Variation(
            f"when their values are sorted along dimension {dim}", partial(_sorted, dim=dim, first=0), sortable
        )
        if any(drawn[path].numel() == drawn[path].shape[dim] for path in sortable):
            yield Variation("when their values are sorted downwards", partial(_sorted, dim=dim, first=1), sortable)
    indices = [path for path, tensor in drawn.items() if _are_free_indices(tensor)]
    yield Variation("when most of their rows are alike", _mostly_first_row, indices or floats[: bool(ranked_dims)])
    of_tokens = [path for path in floats if ranked_dims and drawn[path].shape[:-1] == drawn[floats[0]].shape[:-1]]
    yield Variation("when all their rows are one of two", _two_rows, of_tokens, poisoned=True)


def _sorted(tensor: torch.Tensor, dim: int, first: int) -> torch.Tensor:
    """Sorts rows upwards and downwards in turn. If all were sorted alike, each column would be nearly constant."""
    rows = tensor.movedim(dim, -1).sort().values
    flat = rows.reshape(-1, rows.shape[-1])
    flat[1 - first :: 2] = flat[1 - first :: 2].flip(-1)
    return flat.reshape(rows.shape).movedim(-1, dim)


def _mostly_first_row(tensor: torch.Tensor) -> torch.Tensor:
    """Makes most rows equal to the first, as when most tokens go to one expert, or most updates to one bin."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1).clone()
    rows[torch.arange(len(rows), device=rows.device) % 4 > 0] = rows[0].clone()
    return rows.reshape(tensor.shape)


def _two_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Makes every row one of two, as when a router leaves most experts without a token."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[torch.arange(len(rows), device=rows.device) % 2].reshape(tensor.shape)


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and is_wide_float(tensor.dtype)


def _has_structure(tensor: torch.Tensor) -> bool:
    """Whether it is a mask, or a symmetric or triangular matrix."""
    if tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]:
        corner = tensor[..., :32, :32]
        if corner.allclose(corner.mT) or not corner.tril(-1).any() or not corner.triu(1).any():
            return True
    return not all(bool(end.isfinite()) for end in tensor.aminmax())


def _are_free_indices(tensor: torch.Tensor) -> bool:
    """Whether these indices may take any values.

    Permutations and offsets may not: they have no repeats, or are sorted.
    """
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.numel() < _FEWEST_INDICES:
        return False
    sample = tensor.reshape(-1)[: 2**20]
    return sample.unique().numel() < 0.9 * len(sample) and bool((sample.diff() < 0).any())


def _changed(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor], paths: list[str]) -> Inputs:
    """The inputs with other values, and with the strides and overlaps that the problem declares."""
    changed = clone_tensors(inputs)
    originals, copies = input_tensors(inputs), input_tensors(changed)
    for path in paths:
        writable(copies[path].detach()).copy_(writable(change(originals[path].detach()), like=copies[path]))
    return changed
