"""Tries a candidate whose gradients are right in the other ordinary uses of autograd."""

from collections.abc import Iterable, Iterator

from ....problems.formats.autograd_uses import LAYOUTS, Passes
from ....problems.formats.backward import gradient_sources, in_use, without_gradients
from ....problems.task import Case, Inputs
from ...verdict import CoverageStatus
from ..calls import Call
from ..pair import ModelPair
from .cases import has_time_for
from .probing import complaint, outcome_of

_MOST_SPLITS = 3


def probe_inference(pair: ModelPair, case: Case) -> CoverageStatus:
    return _probe(pair, case, [("under torch.no_grad()", without_gradients(_new_inputs(pair, case)))])


def probe_upstream_layouts(pair: ModelPair, case: Case) -> CoverageStatus:
    inputs = _new_inputs(pair, case)
    uses = [(f"when the upstream gradient is {x}", in_use(inputs, Passes.with_layout, x)) for x in LAYOUTS]
    return _probe(pair, case, uses, "Read it by its own strides, or call .contiguous() on it.")


def probe_retained_graph(pair: ModelPair, case: Case) -> CoverageStatus:
    use = ("in a second backward after retain_graph=True", in_use(_new_inputs(pair, case), Passes.with_retained_graph))
    return _probe(pair, case, [use], "A backward must leave what the forward saved as it was.")


def probe_two_forwards(pair: ModelPair, case: Case) -> CoverageStatus:
    inputs, other = _new_inputs(pair, case), pair.context.task.users_arguments(_new_inputs(pair, case))
    use = ("after two forwards before one backward", in_use(inputs, Passes.with_other_call, *other))
    return _probe(pair, case, [use], "Each forward must save its own tensors, in its ctx.")


def probe_frozen(pair: ModelPair, case: Case) -> CoverageStatus:
    pair.start(case)
    inputs = _new_inputs(pair, case)
    uses = [
        (f"when no gradient is required for {', '.join(labels[:6])}", in_use(inputs, Passes.with_frozen, labels))
        for labels in dict.fromkeys(_frozen_sets(*gradient_sources(pair.reference.oracle.model, inputs)))
    ]
    return _probe(pair, case, uses, "Check each use of requires_grad and ctx.needs_input_grad.")


def probe_second_derivative(pair: ModelPair, case: Case) -> CoverageStatus:
    """Tries the candidate under `create_graph`.

    Raising an error is no fault here: many of torch's own fused operators do.
    """
    inputs = in_use(_new_inputs(pair, case), Passes.with_penalty)
    pair.start(case, afresh=pair.stateful)
    pair.start_variation(case, how := "in a second derivative")
    outcome = outcome_of(pair, Call(inputs, pair.context.next_seed("autograd")))
    if (fault := outcome.fault) and (fault.verdict.status == "incorrect" or not pair.runner.alive):
        advice = "Decorate the backward with torch.autograd.function.once_differentiable, so that this is an error."
        _warn(pair, case, how, advice, fault.verdict.feedback)
    return "failed" if fault else "held" if outcome.was_tried else "untested"


def _probe(pair: ModelPair, case: Case, uses: Iterable[tuple[str, Inputs]], advice: str = "") -> CoverageStatus:
    pair.start(case, afresh=pair.stateful)
    for how, inputs in uses:
        if not has_time_for(pair, calls=10):
            return "untested"
        pair.start_variation(case, how)
        if fault := complaint(pair, Call(inputs, pair.context.next_seed("autograd"))):
            _warn(pair, case, how, advice, fault.verdict.feedback)
            return "failed"
    return "held"


def _warn(pair: ModelPair, case: Case, how: str, advice: str, feedback: str) -> None:
    """One warning tells of every use that failed, and gives the details of the first."""
    where = f" for {case.name}" if len(pair.context.task.cases) > 1 else ""
    if (known := pair.context.warnings.pop("fragile_backward", None)) is None:
        message = f"Its gradients are right as declared{where}, but it fails {how}. {advice}".strip() + f"\n{feedback}"
    else:
        message = known.message + ("" if how in known.message else f"\nIt also fails {how}{where}. {advice}".rstrip())
    pair.context.warn("fragile_backward", message)


def _new_inputs(pair: ModelPair, case: Case) -> Inputs:
    return pair.context.new_call(case, "autograd").inputs


def _frozen_sets(inputs: list[str], weights: list[str]) -> Iterator[tuple[str, ...]]:
    """All inputs, all weights, and halves such that of any two neighbours each is once frozen without the other."""
    labels = [*inputs, *weights]
    bits = range(min((len(labels) - 1).bit_length(), _MOST_SPLITS))
    halves = ([x for at, x in enumerate(labels) if at >> bit & 1 == side] for bit in bits for side in (0, 1))
    return (tuple(each) for each in (inputs, weights, *halves) if 0 < len(each) < len(labels))
