"""The `distribution` contract: many outputs of reference and candidate on one input."""

import torch

from ....problems.compare.elements import Target, worst_error
from ....problems.compare.error_patterns import error_text
from ....problems.compare.native import NativeResult
from ....problems.rng import distribution
from ....runtime.tensors.compare import form_fault
from ..calls import Call
from ..faults import Rejected
from ..pair import ModelPair


def check_distribution(pair: ModelPair) -> None:
    context = pair.context
    inputs, choice = context.new_call(pair.case, "distribution").inputs, context.next_seed("thinning")
    ours: dict[str, list[torch.Tensor]] = {}
    theirs: dict[str, list[torch.Tensor]] = {}
    native = None
    for _ in range(distribution.CALLS):
        context.worker.send_heartbeat()
        native = pair.reference.run(Call(inputs, context.next_seed("samples")))
        answer = pair.answer(Call(inputs, context.next_seed("samples")))
        if fault := form_fault(answer.effects.outputs, native.effects.outputs, values=False):
            raise Rejected("incorrect", fault.code, fault.message)
        got = answer.effects.compared(native.written)
        for path, tensor in native.tensors.items():
            ours.setdefault(path, []).append(distribution.thinned(tensor, choice))
            theirs.setdefault(path, []).append(distribution.thinned(got[path], choice))
    assert native
    level = distribution.FALSE_REJECTION_RATE / 2 / (len(ours) * len(context.task.cases))
    for path in ours:
        reference, candidate = torch.stack(ours[path]), torch.stack(theirs[path])
        _check_fixed_elements(path, reference, candidate, native)
        if found := distribution.differences(reference, candidate, level):
            message = (
                f"Over {distribution.CALLS} calls on one input, {path} has another distribution than the "
                "reference's. In units of the reference's spread, it differs in:\n"
            )
            raise Rejected("incorrect", "wrong_distribution", message + "\n".join(f"  {one}" for one in found[:5]))


def _check_fixed_elements(path: str, reference: torch.Tensor, candidate: torch.Tensor, native: NativeResult) -> None:
    """What is not random is held to the usual bound. The median allows for a rare event that only one side met."""
    if reference.isfinite().all() and not candidate.isfinite().all():
        raise Rejected("incorrect", "wrong_distribution", f"{path} has NaN or inf, which the reference never gave.")
    fixed = distribution.fixed_elements(reference)
    wanted, got, dtype = reference[0][fixed], candidate[:, fixed].median(dim=0).values, native.tensors[path].dtype
    bound = native.uncalibrated_bound(wanted.to(dtype))
    error = worst_error(f"The part of {path} that is not random", got, Target(wanted, wanted, bound))
    if error.wrong:
        raise Rejected("incorrect", "mismatch", error_text(error))
