"""Tries a correct candidate with other weights than the problem's constructor gives."""

from dataclasses import replace

from ....problems.findings import Weight
from ....problems.tensors.weights import change_weights, list_weights
from ...ipc.messages import ChangedWeights, ChangeWeights, OtherConstants
from ..contracts.values import ValuesContract
from ..pair import ModelPair
from .probing import can_probe, complaint


def probe_weights(pair: ModelPair) -> None:
    """A kernel that follows a change after its first call, as most do, costs one call. Only the others are rebuilt."""
    if not isinstance(pair.contract, ValuesContract) or not can_probe(pair):
        return
    case = pair.case
    pair.start(replace(case, name=f"{case.name}, with other weights"))
    if not (weights := list_weights(pair.reference.oracle.model)):
        return
    if pair.stateful:
        weights = _start_afresh(pair)
    changed = _change(pair, weights)
    if not _is_wrong(pair):
        return
    constants, drawn = (
        [each for each in weights if each.constant is not None],
        [x for x in weights if x.constant is None],
    )
    ignored = bool(constants) and _ignores(pair, constants, changed)
    if ignored:
        names = ", ".join(f"{each.name} ({each.constant:g})" for each in constants[:6])
        message = (
            f"It is right only because of how a weight starts, and wrong for a trained model. Read each of: {names}."
        )
        pair.context.warn("ignores_weights", message)
    if ignored and drawn:
        _start_afresh(pair)
        _change(pair, drawn)
    if not ignored or (drawn and _is_wrong(pair)):
        pair.context.warn(
            "folds_weights",
            "It works from its own copy of the weights, or from something derived from them, and misses a later "
            "change to them. That is safe only for a model whose weights are frozen.",
        )
    pair.start(case, afresh=True)


def _start_afresh(pair: ModelPair) -> list[Weight]:
    """With one call, in which a kernel may fold its weights. Returns those that are not state, which a call changes."""
    pair.start(pair.case, afresh=True)
    before = list_weights(pair.reference.oracle.model)
    _is_wrong(pair)
    return [weight for weight in list_weights(pair.reference.oracle.model) if weight in before]


def _change(pair: ModelPair, weights: list[Weight]) -> dict[str, str]:
    pair.runner.send(ChangeWeights(weights=weights))
    change_weights(pair.reference.oracle.model, weights)
    pair.reference.oracle.weights_changed()
    return pair.runner.parse(ChangedWeights, pair.runner.receive()).digests


def _ignores(pair: ModelPair, constants: list[Weight], changed: dict[str, str]) -> bool:
    digests = {each.digest for each in constants}
    values = list({each.constant for each in constants if each.constant is not None})
    also = [name for name, digest in changed.items() if digest in digests]
    # A kernel that lacks some of these tensors may hold their values joined in another.
    for uniform in (False,) if digests <= set(changed.values()) else (False, True):
        pair.start(pair.case, afresh=True, constants=OtherConstants(values=values, uniform=uniform, also=also))
        if not _is_wrong(pair):
            return False
    return True


def _is_wrong(pair: ModelPair) -> bool:
    fault = complaint(pair, pair.context.new_call(pair.case, "weights"))
    return fault is not None and fault.verdict.status == "incorrect"
