"""Probes for a problem with a checker of its own, whose tolerances are meant for the declared inputs only."""

from typing import Any

import torch

from ....problems.tensors.seeds import seed_all
from ....runtime.tensors.compare import Bound, sample, share_of_bound, typical_size
from ....runtime.tensors.kinds import is_wide_float
from ....runtime.tensors.tree import clone_tensors, map_tensors, tensors
from ...ipc.messages import CallMode
from ..calls import Call
from ..faults import Rejected
from ..pair import ModelPair

_GROSS = 0.1
"""Of an element's size, or of the typical size. No choice of precision explains more."""
_MANY = 0.1


def checkers_complaint(pair: ModelPair, call: Call, mode: CallMode) -> Rejected | None:
    """What the problem's checker finds wrong.

    It counts only if the checker accepts the reference's answer, and the candidate's is far from that: a tenth off in
    many elements.
    """
    answer = None
    try:
        answer = pair.answer(call, mode)
        pair.rule(call, None, answer)
    except Rejected as rejection:
        if rejection.verdict.code == "out_of_memory":
            raise
        expected = _reference_output(pair, call)
        if expected is None or not _passes(pair, call, expected):
            return None
        wrong = _gross_errors(answer.output, expected) if answer and mode in ("plain", "observed") else {}
        if not wrong or any(mask.float().mean() > _MANY or not got.isfinite().all() for got, mask in wrong.values()):
            return rejection.without_frames()
    return None


def follows_reference(pair: ModelPair, call: Call) -> bool:
    expected, answer = _reference_output(pair, call), pair.answer(call)
    wrong = _gross_errors(answer.output, expected)
    return bool(wrong) and not any(mask.any() for _, mask in wrong.values())


def overlooked_errors(pair: ModelPair, call: Call) -> str | None:
    """Some checkers ask only that 99% of the elements match. Says where the candidate makes use of that."""
    expected, answer = _reference_output(pair, call), pair.answer(call)
    for path, (got, mask) in _gross_errors(answer.output, expected).items():
        if 0 < (count := int(mask.sum())) <= _MANY * mask.numel():
            spoiled = got.masked_fill(mask, 1e4)
            if _passes(pair, call, map_tensors(lambda x: spoiled if x is got else x, answer.output)):  # noqa: B023
                return f"{count:,} of {mask.numel():,} elements of {path} are far from the reference's"
    return None


def _reference_output(pair: ModelPair, call: Call) -> Any:
    """None where the reference fails."""
    args, kwargs = clone_tensors(call.inputs)
    seed_all(call.seed, pair.context.device)
    try:
        with torch.no_grad():
            return pair.reference.oracle.model(*args, **kwargs)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception:
        return None


def _passes(pair: ModelPair, call: Call, output: Any) -> bool:
    assert pair.context.task.checker
    try:
        with torch.no_grad():
            return not pair.context.task.checker(clone_tensors(call.inputs), output)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception:
        return False


def _gross_errors(output: Any, expected: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """For each floating-point output of the right shape: the candidate's, and where it is far off."""
    found, theirs = {}, tensors(expected, "output").values()
    for (path, got), wanted in zip(tensors(output, "output").items(), theirs, strict=False):
        if got.shape == wanted.shape and is_wide_float(got.dtype) and got.layout == torch.strided:
            sizes = sample(wanted).abs()
            bound = Bound(_GROSS * typical_size(sizes[sizes.isfinite()]), _GROSS)
            found[path] = got, share_of_bound(got, wanted.to(got.device), bound) > 1
    return found
