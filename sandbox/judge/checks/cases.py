"""The checks that come before timing: every case, on new secret inputs."""

from ....problems.rng.diagnosis import FUSING_HINT, both_patterns
from ....problems.rng.patterns import first_difference
from ....problems.task import Case
from ..audit import ProblemTraits, describe_inputs
from ..calls import Call
from ..contracts.distribution import DistributionContract
from ..contracts.values import ValuesContract
from ..coverage import CoverageLog
from ..faults import Rejected
from ..pair import ModelPair
from .diagnosis import diagnose
from .distribution import check_distribution

_CALLS_FOR_FIRST_CASE = 5
_MANY_CASES = 8


def check_cases(pair: ModelPair, traits: ProblemTraits, coverage: CoverageLog) -> list[list[str]]:
    """Returns the inputs of each case, in words."""
    cases = pair.context.task.cases
    later_calls = 1 if len(cases) > _MANY_CASES else 2
    checked = []
    for number, case in enumerate(cases):
        try:
            call = _check_case(pair, traits, case, later_calls if number else _CALLS_FOR_FIRST_CASE)
        except Rejected as rejection:
            raise rejection.amended(before=f"For {case.name}:" if len(cases) > 1 else "") from None
        checked.append(describe_inputs(call))
        coverage.note_checked(call)
        del call
    return checked


def _check_case(pair: ModelPair, traits: ProblemTraits, case: Case, calls: int) -> Call:
    """Returns the last call."""
    pair.start(case)
    call = None
    for number in range(calls):
        if number >= 2 and not has_time_for(pair, calls=20):
            break
        call = pair.context.new_call(case, "check")
        try:
            pair.check(call)
        except Rejected as rejection:
            raise diagnose(pair, traits, call, rejection.without_frames()) from None
    if traits.contract is DistributionContract:
        check_distribution(pair)
    assert call
    return call


def check_under_watch(pair: ModelPair, traits: ProblemTraits) -> None:
    """One call with fresh memory poisoned and guarded, and its draws recorded."""
    call = pair.context.new_call(pair.case, "watch")
    try:
        answer = pair.check(call, "observed")
    except Rejected as rejection:
        raise diagnose(pair, traits, call, rejection.without_frames(), watched=True) from None
    draws = traits.draws.get(pair.case.name) if traits.contract is ValuesContract else None
    if draws and answer.draws and pair.context.device.type == "cpu" and first_difference(draws, answer.draws):
        pair.context.warn(
            "rng_order",
            "Its draws equal the reference's only by luck of their size on the CPU. On a GPU they will differ.\n"
            f"{both_patterns(draws, answer.draws)}\n{FUSING_HINT}",
        )


def has_time_for(pair: ModelPair, calls: int) -> bool:
    """Whether a repeated check fits in the time limit. A slow candidate gets fewer of them, rather than a timeout."""
    return pair.memory.seconds * calls < pair.runner.seconds_left
