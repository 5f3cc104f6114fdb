"""What all probes share. They leave what the problem declares, so they only warn, and only of what is clearly wrong."""

import math
from typing import NamedTuple

import torch

from kernelloop.errors import ProblemError

from ....problems.compare.elements import Target, worst_error
from ....problems.compare.native import NativeResult
from ....problems.compare.oracle import Oracle
from ....problems.findings import OutputError
from ....runtime.tensors.compare import form_fault
from ....runtime.tensors.kinds import is_wide_float
from ...ipc.messages import CallMode
from ..calls import Answer, Call
from ..contracts.values import ValuesContract
from ..faults import Rejected
from ..pair import ModelPair
from .own_checker import checkers_complaint

_CLEARLY_WRONG = 30
"""Times the bound. Out of its range a problem may be ill-conditioned, so a near miss there says little."""
_CLEARLY_WRONG_IN_HALF = 4
"""Thirty times the bound of bf16 is the whole value."""
_RARE, _MOST = 0.02, 0.5
_FEW_ROWS = 4


class ProbeOutcome(NamedTuple):
    was_tried: bool
    """False where the reference itself breaks down: the problem was never meant to go there."""
    fault: Rejected | None = None


def complaint(pair: ModelPair, call: Call, mode: CallMode = "plain") -> Rejected | None:
    return outcome_of(pair, call, mode).fault


def outcome_of(pair: ModelPair, call: Call, mode: CallMode = "plain") -> ProbeOutcome:
    """Runs one probe. Raises `Rejected` only if the runner is out of memory, which says nothing of the candidate."""
    if pair.skips_reference:
        return ProbeOutcome(True, checkers_complaint(pair, call, mode))
    try:
        native = pair.expect(call)
    except ProblemError:
        if pair.stateful:  # The reference may have changed its state before it failed.
            pair.start(pair.case, afresh=True)
        return ProbeOutcome(False)
    if (
        native
        and not pair.stateful
        and any(is_wide_float(x.dtype) and x.isnan().any() for x in native.tensors.values())
    ):
        return ProbeOutcome(False)
    try:
        answer = pair.answer(call, mode)
        if not (
            native and isinstance(pair.contract, ValuesContract) and not pair.stateful and _is_near(answer, native)
        ):
            pair.rule(call, native, answer)
    except Rejected as rejection:
        verdict = rejection.verdict
        if verdict.code == "out_of_memory":
            raise
        if verdict.code != "ill_conditioned" and not _is_near_miss(verdict.errors, pair.reference.oracle):
            return ProbeOutcome(True, rejection.without_frames())
    return ProbeOutcome(True)


def _is_near_miss(errors: list[OutputError], oracle: Oracle) -> bool:
    clear = [error for error in errors if not _says_little(error, oracle.strayed)]
    if not clear:
        return bool(errors)
    # In a call of few rows, one that tips is not rare.
    may_have_tipped = all("float16" in x.dtype and math.isfinite(x.error) and _fits_few_rows(x) for x in clear)
    return may_have_tipped and oracle.tips_as_far(clear)


def _fits_few_rows(error: OutputError) -> bool:
    return error.wrong <= _FEW_ROWS * math.prod(error.shape[-1:])


def _says_little(error: OutputError, strayed: float) -> bool:
    """Whether an error is too small or too rare to warn of.

    `strayed` is the share of its own elements that the reference gets far wrong.
    """
    if not math.isfinite(error.error):
        return False
    reference_strays = strayed > 0 and error.wrong <= max(_MOST, 10 * strayed) * math.prod(error.shape)
    if "float16" not in error.dtype:
        return reference_strays or error.error < _CLEARLY_WRONG * error.bound
    # In half precision, rounding can tip a saturated softmax in a few rows.
    is_rare = error.wrong < _RARE * math.prod(error.shape)
    return reference_strays or is_rare or error.error < _CLEARLY_WRONG_IN_HALF * error.bound


def _is_near(answer: Answer, native: NativeResult) -> bool:
    """Whether the answer is so close to the native run's that the fp64 run can be skipped."""
    if answer.overrun or form_fault(answer.effects.outputs, native.effects.outputs):
        return False
    if any(tensor.is_meta for tensor in answer.effects.held.values() if isinstance(tensor, torch.Tensor)):
        return False
    got = answer.effects.compared(native.written)
    return not form_fault(got, native.tensors) and not any(
        worst_error(path, got[path], Target(tensor, tensor, native.uncalibrated_bound(tensor))).wrong
        for path, tensor in native.tensors.items()
    )
