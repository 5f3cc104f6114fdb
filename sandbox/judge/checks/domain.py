"""Tries a correct candidate on other signs and scales than the problem declares."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ....problems.compare.elements import Target, form_fault, worst_error
from ....problems.compare.oracle import NativeResult
from ....problems.task import Inputs
from ....problems.tensors.tree import input_tensors, leaves, map_tensors
from ..calls import Call
from ..contracts.values import ValuesContract
from ..faults import Rejected
from ..pair import ModelPair
from .cases import has_time_for

_CLEARLY_WRONG = 30
"""Out of its range a problem may be ill-conditioned, so a near miss of the bound there says little."""


def probe_domain(pair: ModelPair) -> None:
    """Warns if a candidate that is right on the declared inputs is wrong on other signs or scales."""
    context, case = pair.context, pair.case
    if not isinstance(pair.contract, ValuesContract) or not has_time_for(pair, calls=10):
        return
    call = context.new_call(case, "domain")
    # Fixed bounds are meant for the declared scale.
    pair.reference.oracle.rules = replace(pair.reference.oracle.rules, tolerances={})
    for name, change in _other_domains(call.inputs):
        # Under its own name, so that the scale of these outputs widens no bound of the declared ones.
        pair.start(replace(case, name=f"{case.name}, {name}"))
        if complaint := _complaint(pair, Call(_changed(call.inputs, change), call.seed)):
            context.warn("narrow_domain", f"It is right on the declared inputs, but not {name}. {complaint}")
            return


def _other_domains(inputs: Inputs) -> Iterator[tuple[str, Callable[[torch.Tensor], torch.Tensor]]]:
    floats = [tensor for tensor in input_tensors(inputs).values() if _is_data(tensor)]
    if any(bool(tensor.min() >= 0) for tensor in floats):
        yield "with negative values among them", lambda tensor: (tensor - tensor.mean()).mul_(4)
        yield "when they are all negative", torch.neg
    if floats:
        yield "at 100 times their scale", lambda tensor: tensor * 100
        yield "at a hundredth of their scale", lambda tensor: tensor / 100


def _is_data(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 1


def _changed(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    def apply(tensor: torch.Tensor) -> torch.Tensor:
        return change(tensor.detach()).requires_grad_(tensor.requires_grad) if _is_data(tensor) else tensor

    return map_tensors(apply, inputs)


def _complaint(pair: ModelPair, call: Call) -> str | None:
    try:
        native = pair.expect(call)
    except ProblemError:
        return None
    assert native
    # Where the reference itself breaks down, the problem was never meant to go.
    if not pair.stateful and not all(map(_has_no_nan, native.tensors.values())):
        return None
    try:
        answer = pair.answer(call)
        if pair.stateful or not _near_the_reference(dict(leaves(answer.output, "output")), native):
            pair.rule(call, native, answer)
    except Rejected as rejection:
        errors = rejection.verdict.errors
        near_miss = errors and all(error.error < _CLEARLY_WRONG * error.bound for error in errors)
        if not near_miss and rejection.verdict.code not in ("out_of_memory", "ill_conditioned"):
            return rejection.verdict.feedback
    return None


def _near_the_reference(outputs: dict[str, Any], native: NativeResult) -> bool:
    """Spares the fp64 run where there is plainly nothing to warn of."""
    if native.written or form_fault(outputs, native.outputs):
        return False
    return not any(
        worst_error(path, outputs[path], Target(tensor, tensor, native.uncalibrated_bound(tensor))).wrong
        for path, tensor in native.tensors.items()
    )


def _has_no_nan(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.element_size() == 1 or not bool(tensor.isnan().any())
