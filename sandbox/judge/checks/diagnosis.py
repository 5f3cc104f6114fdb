"""Finds why an output was wrong, by calling the candidate again. It changes the explanation, never the verdict."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ....problems.compare.elements import Target, count_true, worst_error
from ....problems.findings import DrawReport
from ....problems.rng.diagnosis import Stream, diagnose_draws
from ....problems.rng.noise_plans import NoisePlan
from ....problems.tensors.seeds import generator_state
from ....runtime.tensors.tree import clone_tensors, tensors
from ...ipc.arena import POISON
from ...ipc.messages import AdoptWeights, CallMode, WeightsReply
from ..audit import ProblemTraits, record_draws
from ..calls import Answer, Call
from ..faults import Rejected
from ..pair import ModelPair

_LARGEST_COMPARED_TWICE = 2**28


def diagnose(
    pair: ModelPair, traits: ProblemTraits, call: Call, rejection: Rejected, *, watched: bool = False
) -> Rejected:
    if rejection.verdict.code not in ("mismatch", "rng_state"):
        return rejection
    right_before = pair.memory.right_calls
    # A candidate that fails in some other way while it is examined is still wrong as first found.
    with suppress(Rejected, torch.OutOfMemoryError):
        if pair.memory.seconds * 8 < pair.runner.seconds_left:
            return _examine(pair, traits, call, rejection, right_before, watched)
    return rejection


def after_right_calls(rejection: Rejected, count: int, stateful: bool) -> Rejected:
    cause = (
        "The reference keeps state between calls: update it as the reference does."
        if stateful
        else "Look for an output or a buffer kept from an earlier call, a race, or a case that few inputs reach."
    )
    return rejection.amended(after=f"The {count} checked call{'s' * (count > 1)} before this one passed. {cause}")


def _examine(
    pair: ModelPair, traits: ProblemTraits, call: Call, rejection: Rejected, right_before: int, watched: bool
) -> Rejected:
    answer, right = _try_again(pair, call, "observed")
    if answer.overrun:
        return rejection.amended(before=f"It writes {answer.overrun}.", code="out_of_bounds_write")
    if not right and "unwritten_padding" not in pair.context.warnings and (unwritten := _unwritten(answer.output)):
        return rejection.amended(before=unwritten, code="unwritten_output")
    if watched and not right and _try_again(pair, call, "plain")[1]:
        advice = "It is wrong when fresh memory holds NaN: it reads memory from torch.empty that it never wrote."
        return rejection.amended(before=advice, code="uninitialised_read")
    if right_before and rejection.verdict.code == "mismatch":
        return after_right_calls(rejection, right_before, traits.stateful)
    if not right and (weights := _weights_at_fault(pair, call, rejection)):
        return weights
    if traits.stochastic and pair.memory.draws:
        return _draws_at_fault(pair, call, rejection, answer, right)
    return rejection.amended(after=_unsteadiness(pair, call))


def _try_again(pair: ModelPair, call: Call, mode: CallMode, plan: NoisePlan | None = None) -> tuple[Answer, bool]:
    """Also says whether the values were right."""
    pair.start(pair.case, afresh=pair.stateful)
    return _call_and_rule(pair, call, mode, plan)


def _call_and_rule(pair: ModelPair, call: Call, mode: CallMode, plan: NoisePlan | None = None) -> tuple[Answer, bool]:
    native = pair.expect(call)
    answer = pair.answer(call, mode, plan)
    return answer, pair.is_right(call, native, replace(answer, generators=None, overwritten=[]))


def _unwritten(output: Any) -> str | None:
    for path, tensor in tensors(output, "output").items():
        if (
            tensor.numel()
            and tensor.is_floating_point()
            and tensor.layout == torch.strided
            and tensor.element_size() > 1
        ):
            poisoned = (tensor.reshape(-1, 1).contiguous().view(torch.uint8) == POISON).all(dim=1)
            if count := count_true(poisoned):
                return (
                    f"{count:,} elements of {path} are never written, or come from memory that was never written. "
                    "Check that the grid covers the whole tensor, and that sums start from zero."
                )
    return None


def _weights_at_fault(pair: ModelPair, call: Call, rejection: Rejected) -> Rejected | None:
    pair.start(pair.case, afresh=pair.stateful)
    reply = pair.runner.parse(WeightsReply, pair.runner.ask(AdoptWeights()))
    if not (replaced := reply.replaced):
        return None
    names = ", ".join(name[:80] for name in replaced[:6])
    advice = (
        "Both models are built under one seed, so create the same parameters, in the same order and with the same "
        "initialisers, as the reference's __init__ does. Keeping its nn modules is the simplest way."
    )
    advice += " Its names match the reference's, so `--weights copy` would load those instead." * reply.names_match
    if _call_and_rule(pair, call, "plain")[1]:
        message = f"The arithmetic is right: with the reference's weights, the output matches. These differ: {names}."
        return Rejected("incorrect", "weight_order", f"{message}\n{advice}", errors=rejection.verdict.errors)
    rejection.amended(after=f"These weights also seem to differ from the reference's: {names}. {advice}")
    pair.start(pair.case, afresh=True)
    return None


def _draws_at_fault(pair: ModelPair, call: Call, rejection: Rejected, answer: Answer, right: bool) -> Rejected:
    if answer.generators is None:
        return rejection
    if right and rejection.verdict.code == "mismatch":
        message = (
            "Run without torch.compile, it is right: compiled code draws other random numbers. "
            'options={"fallback_random": True} keeps torch\'s stream, unless the compiler also reorders the draws.'
        )
        return (
            rejection if _try_again(pair, call, "plain")[1] else rejection.amended(before=message, code="rng_generator")
        )
    context, seeded = pair.context, pair.reference.seeded_state(call)
    draws = record_draws(context, context.new_oracle(pair.case), call)
    reference = Stream(draws, seeded, generator_state(context.device))

    def replay(plan: NoisePlan) -> bool:
        with suppress(Rejected):
            if pair.runner.alive and pair.memory.seconds * 4 < pair.runner.seconds_left:
                return _try_again(pair, call, "plain", plan)[1]
        return False

    candidate = Stream(answer.draws, seeded, answer.generators)
    finding = diagnose_draws(reference, candidate, context.request.source or "", output_is_right=right, replay=replay)
    report = DrawReport(reference=draws[:200], candidate=answer.draws[:200], suggestion=finding.suggestion)
    if finding.code is None:
        return rejection.amended(after=finding.message, draws=report)
    return Rejected("incorrect", finding.code, finding.message, errors=rejection.verdict.errors, draws=report)


def _unsteadiness(pair: ModelPair, call: Call) -> str:
    if pair.stateful or pair.memory.output_bytes > _LARGEST_COMPARED_TWICE:
        return ""
    first = clone_tensors(pair.answer(call).effects.compared(set()))
    second = pair.answer(call).effects.compared(set())
    alike = [
        path for path in pair.memory.bounds if path in first.keys() & second and first[path].shape == second[path].shape
    ]
    for path in alike:
        if worst_error(path, second[path], Target(first[path], first[path], pair.memory.bounds[path])).wrong:
            return "The output also changes between calls on the same input: look for a race or a missing barrier."
    return ""
