"""Tries a correct candidate with other weights than the problem's constructor gives."""

from collections.abc import Sequence

from ....problems.findings import Weight
from ....problems.task import Case
from ....problems.tensors.weights import change_weights, list_weights, weights_of
from ...ipc.messages import ChangedWeights, ChangeWeights, OtherConstants
from ...verdict import CoverageStatus
from ..contracts.distribution import DistributionContract
from ..faults import Rejected
from ..pair import ModelPair
from .distribution import check_distribution
from .own_checker import follows_reference
from .probing import complaint


def probe_weights(pair: ModelPair, cases: Sequence[Case]) -> list[CoverageStatus]:
    """For the cases of one model. A kernel that follows a change after its first calls, as most do, is not rebuilt."""
    pair.start(cases[0])
    if not weights_of(pair.context.pristine_reference(cases[0], None)):
        return ["held"] * len(cases)
    if not (weights := _after_first_calls(pair, cases, afresh=pair.stateful)):
        return ["held"] * len(cases)
    changed = _change(pair, weights)
    wrong = [case for case in cases if _is_wrong(pair, case)]
    # A problem's own checker allows answers that are not the reference's, so to differ proves nothing.
    if wrong and not pair.context.task.checker:
        _warn(pair, wrong[0], weights, changed)
    if wrong or pair.context.task.checker:
        pair.start(cases[0], afresh=True)
    return [("untested" if pair.context.task.checker else "failed") if x in wrong else "held" for x in cases]


def _warn(pair: ModelPair, case: Case, weights: list[Weight], changed: dict[str, str]) -> None:
    """Tells a kernel that never reads a weight from one that reads it once."""
    constants, drawn = [x for x in weights if x.constant is not None], [x for x in weights if x.constant is None]
    ignored = bool(constants) and _ignores(pair, case, constants, changed)
    if ignored:
        names = ", ".join(f"{each.name} ({each.constant:g})" for each in constants[:6])
        message = (
            f"It is right only because of how a weight starts, and wrong for a trained model. Read each of: {names}."
        )
        pair.context.warn("ignores_weights", message)
    if ignored and drawn:
        _after_first_calls(pair, [case], afresh=True)
        _change(pair, drawn)
    if not ignored or (drawn and _is_wrong(pair, case)):
        where = f"For {case.name}, it" if len(pair.context.task.cases) > 1 else "It"
        message = (
            f"{where} works from its own copy of the weights, or from something derived from them, and misses a later "
            "change to them. That is safe only for a model whose weights are frozen."
        )
        pair.context.warn("folds_weights", message)


def _after_first_calls(pair: ModelPair, cases: Sequence[Case], *, afresh: bool) -> list[Weight]:
    """In those a kernel may fold its weights. Returns the ones that are neither state nor a cache that a call fills."""
    pair.start(cases[0], afresh=afresh)
    for case in cases:
        if case.name not in pair.called:
            pair.start(case)
            complaint(pair, pair.context.new_call(case, "weights"))
    own = weights_of(pair.context.pristine_reference(cases[0], None))
    weights = [weight for weight in list_weights(pair.reference.oracle.model) if weight.name in own]
    unchanged = list_weights(pair.context.pristine_reference(cases[0], None)) if pair.stateful else weights
    return [weight for weight in weights if weight in unchanged]


def _change(pair: ModelPair, weights: list[Weight]) -> dict[str, str]:
    pair.runner.send(ChangeWeights(weights=weights))
    change_weights(pair.reference.oracle.model, weights)
    pair.reference.oracle.weights_changed()
    return pair.runner.parse(ChangedWeights, pair.runner.receive()).digests


def _ignores(pair: ModelPair, case: Case, constants: list[Weight], changed: dict[str, str]) -> bool:
    digests = {each.digest for each in constants}
    values = list({each.constant for each in constants if each.constant is not None})
    also = [name for name, digest in changed.items() if digest in digests]
    # A kernel that lacks some of these tensors may hold their values joined in another.
    for uniform in (False,) if digests <= set(changed.values()) else (False, True):
        pair.start(case, afresh=True, constants=OtherConstants(values=values, uniform=uniform, also=also))
        if not _is_wrong(pair, case):
            return False
    return True


def _is_wrong(pair: ModelPair, case: Case) -> bool:
    pair.start_variation(case, "with other weights")
    call = pair.context.new_call(case, "weights")
    if pair.context.task.checker:
        return not follows_reference(pair, call)
    if complaint(pair, call):
        return True
    try:
        if isinstance(pair.contract, DistributionContract):  # One draw shows only a gross error.
            check_distribution(pair)
    except Rejected:
        return True
    return False
