"""Tries a correct candidate on other signs, scales and orders of values than the problem declares."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from ....problems.compare.oracle import Oracle
from ....problems.task import Case, Inputs
from ....problems.tensors.contents import input_tensors
from ....runtime.tensors.kinds import is_wide_float, same_bits
from ....runtime.tensors.memory import writable
from ....runtime.tensors.tree import clone_tensors
from ...verdict import CoverageStatus
from ..calls import Call
from ..pair import ModelPair
from .own_checker import overlooked_errors
from .probing import complaint

Change = Callable[[torch.Tensor], torch.Tensor]
Domain = tuple[str, Change, list[str]]
"""Its name, what it does to an input, and the paths of those inputs."""

_FEWEST_INDICES = 256


def probe_domain(pair: ModelPair, case: Case) -> CoverageStatus:
    context = pair.context
    pair.start(case, afresh=pair.stateful and "fragile_backward" in context.warnings)
    call = context.new_call(case, "domain")
    if pair.skips_reference and (overlooked := overlooked_errors(pair, call)):
        context.warn("loose_bound", f"The problem's checker passes it, but {overlooked}.")
        return "failed"
    given = {path: x for path, x in input_tensors(call.inputs).items() if x.layout == torch.strided and x.numel()}
    # A table or mask that is the same in every call has an order that a kernel may rely on.
    others = input_tensors(context.new_call(case, "domain").inputs)
    drawn = {path: x for path, x in given.items() if path not in others or not same_bits(x, others[path])}
    del others
    many = {path: x for path, x in given.items() if x.numel() > 1}
    domains = [
        *_other_orders({path: x for path, x in drawn.items() if path in many}, pair.memory.ranked_dims),
        *_other_scales(many),
        *_other_numbers({path: x for path, x in given.items() if path not in many}),
    ]
    for name, change, paths in domains:
        if paths:
            pair.start_variation(case, name)
            with _without_fixed_bounds(pair.reference.oracle):
                fault = complaint(pair, Call(_changed(call.inputs, change, paths), call.seed))
            if fault:
                which = f" of {case.name}" if len(context.task.cases) > 1 else ""
                message = f"It is right on the declared inputs{which}, but not {name}. {fault.verdict.feedback}"
                context.warn("narrow_domain", message)
                return "failed"
    return "held"


@contextmanager
def _without_fixed_bounds(oracle: Oracle) -> Iterator[None]:
    """They are meant for the declared scale."""
    declared, oracle.rules = oracle.rules, replace(oracle.rules, tolerances={})
    try:
        yield
    finally:
        oracle.rules = declared


def _other_numbers(single: dict[str, torch.Tensor]) -> Iterator[Domain]:
    """A timestep, a position or a scale. An integer goes down, so that it stays a valid index."""
    for path, tensor in single.items():
        name = f"with another value of {path}"
        if _is_real(tensor):
            yield name, lambda x: torch.where(x == 0, 0.25, x * 0.6), [path]
        elif tensor.dtype in (torch.int32, torch.int64, torch.bool):
            yield name, lambda x: torch.where(x == 0, 1, x.long() // 2).to(x.dtype), [path]


def _other_scales(given: dict[str, torch.Tensor]) -> Iterator[Domain]:
    floats = [path for path, tensor in given.items() if _is_real(tensor)]
    if any(bool(given[path].min() >= 0) for path in floats):
        yield "with negative values among them", lambda tensor: (tensor - tensor.mean()).mul_(4), floats
        yield "when they are all negative", torch.neg, floats
    yield "at 100 times their scale", lambda tensor: tensor * 100, floats
    yield "at a hundredth of their scale", lambda tensor: tensor / 100, floats


def _other_orders(drawn: dict[str, torch.Tensor], ranked_dims: set[int]) -> Iterator[Domain]:
    floats = [path for path, tensor in drawn.items() if _is_real(tensor) and not _has_structure(tensor)]
    for dim in sorted({-1} | ranked_dims):
        sortable = [path for path in floats if -drawn[path].ndim <= dim]
        yield f"when their values are sorted along dimension {dim}", partial(_sorted, dim=dim, first=0), sortable
        if any(drawn[path].numel() == drawn[path].shape[dim] for path in sortable):
            yield "when their values are sorted downwards", partial(_sorted, dim=dim, first=1), sortable
    indices = [path for path, tensor in drawn.items() if _are_free_indices(tensor)]
    yield "when most of their rows are alike", _mostly_first_row, indices or floats[: bool(ranked_dims)]


def _sorted(tensor: torch.Tensor, dim: int, first: int) -> torch.Tensor:
    """Upwards and downwards in turn. Were all rows sorted alike, each column would be nearly constant."""
    rows = tensor.movedim(dim, -1).sort().values
    flat = rows.reshape(-1, rows.shape[-1])
    flat[1 - first :: 2] = flat[1 - first :: 2].flip(-1)
    return flat.reshape(rows.shape).movedim(-1, dim)


def _mostly_first_row(tensor: torch.Tensor) -> torch.Tensor:
    """As when most tokens go to one expert, or most updates to one bin."""
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.ndim > 1 else 1).clone()
    rows[torch.arange(len(rows), device=rows.device) % 4 > 0] = rows[0].clone()
    return rows.reshape(tensor.shape)


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and is_wide_float(tensor.dtype)


def _has_structure(tensor: torch.Tensor) -> bool:
    """A mask, or a symmetric or triangular matrix."""
    if tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]:
        corner = tensor[..., :32, :32]
        if corner.allclose(corner.mT) or not corner.tril(-1).any() or not corner.triu(1).any():
            return True
    return not all(bool(end.isfinite()) for end in tensor.aminmax())


def _are_free_indices(tensor: torch.Tensor) -> bool:
    """Permutations and offsets have no repeats, or are sorted."""
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.numel() < _FEWEST_INDICES:
        return False
    sample = tensor.reshape(-1)[: 2**20]
    return sample.unique().numel() < 0.9 * len(sample) and bool((sample.diff() < 0).any())


def _changed(inputs: Inputs, change: Change, paths: list[str]) -> Inputs:
    """With the strides and overlaps that the problem declares."""
    changed = clone_tensors(inputs)
    originals, copies = input_tensors(inputs), input_tensors(changed)
    for path in paths:
        writable(copies[path].detach()).copy_(writable(change(originals[path].detach()), like=copies[path]))
    return changed
