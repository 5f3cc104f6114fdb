"""The `distribution` contract: many outputs of reference and candidate on one input."""

import torch

from ....problems.compare.elements import Target, worst_error
from ....problems.compare.error_patterns import error_text
from ....problems.compare.native import NativeResult
from ....problems.rng import distribution
from ....runtime.tensors.compare import EXACT, Bound, form_fault, share_of_bound
from ..calls import Call
from ..contracts.distribution import DistributionContract
from ..faults import Rejected
from ..pair import ModelPair


def check_distribution(pair: ModelPair) -> None:
    context = pair.context
    inputs, choice = context.new_call(pair.case, "distribution").inputs, context.next_seed("thinning")
    ours: dict[str, list[torch.Tensor]] = {}
    theirs: dict[str, list[torch.Tensor]] = {}
    call, native, has_drawn = None, None, False
    for _ in range(distribution.CALLS):
        context.worker.send_heartbeat()
        native = pair.reference.run(call := Call(inputs, context.next_seed("samples")))
        has_drawn = has_drawn or pair.reference.has_drawn(call, native)
        answer = pair.answer(Call(inputs, context.next_seed("samples")))
        if fault := form_fault(answer.effects.outputs, native.effects.outputs, values=False):
            raise Rejected("incorrect", fault.code, fault.message)
        got = answer.effects.compared(native.written)
        for path, tensor in native.tensors.items():
            ours.setdefault(path, []).append(distribution.thinned(tensor, choice))
            theirs.setdefault(path, []).append(distribution.thinned(got[path], choice))
    if not has_drawn:  # Then its calls were judged by their values.
        return
    assert call and native and isinstance(pair.contract, DistributionContract)
    bounds = pair.contract.fixed_bounds(call, native, ours, choice)
    level = distribution.FALSE_REJECTION_RATE / 2 / (len(ours) * len(context.task.cases))
    for path in ours:
        reference, candidate = torch.stack(ours[path]), torch.stack(theirs[path])
        _check_fixed_elements(path, reference, candidate, native, bounds.get(path))
        pilot, bound = reference[: distribution.PILOT_CALLS], bounds.get(path, EXACT)
        reference, candidate = (distribution.without_rounding(side, pilot, bound) for side in (reference, candidate))
        if found := distribution.differences(reference, candidate, level):
            message = (
                f"Over {distribution.CALLS} calls on one input, {path} has another distribution than the "
                "reference's. In units of the reference's spread, it differs in:\n"
            )
            raise Rejected("incorrect", "wrong_distribution", message + "\n".join(f"  {one}" for one in found[:5]))


def _check_fixed_elements(
    path: str, reference: torch.Tensor, candidate: torch.Tensor, native: NativeResult, bound: Bound | None
) -> None:
    """What is not random must be within its bound in half of the calls, since only one side may meet a rare event."""
    if reference.isfinite().all() and not candidate.isfinite().all():
        raise Rejected("incorrect", "wrong_distribution", f"{path} has NaN or inf, which the reference never gave.")
    fixed = distribution.fixed_elements(reference)
    wanted, calls = reference[0][fixed], candidate[:, fixed]
    bound = bound or native.uncalibrated_bound(wanted.to(native.tensors[path].dtype.to_real()))
    got = calls.gather(0, share_of_bound(calls, wanted, bound).median(dim=0, keepdim=True).indices)[0]
    error = worst_error(f"The part of {path} that is not random", got, Target(wanted, wanted, bound))
    if error.wrong:
        raise Rejected("incorrect", "mismatch", error_text(error))
