"""The checks that come before timing: every case, on new secret inputs."""

from ....problems.rng.diagnosis import FUSING_HINT, both_patterns
from ....problems.rng.patterns import first_difference
from ....problems.task import Case
from ..audit import Audit, describe_inputs
from ..faults import Rejected
from ..pair import Subject
from .diagnosis import diagnose
from .distribution import check_distribution

_CALLS_FOR_FIRST_CASE = 5
_MANY_CASES = 8


def check_cases(subject: Subject, audit: Audit) -> list[list[str]]:
    """Returns the inputs of each case, in words."""
    cases = subject.bench.task.cases
    later_calls = 1 if len(cases) > _MANY_CASES else 2
    checked = []
    for number, case in enumerate(cases):
        try:
            checked.append(_check_case(subject, audit, case, later_calls if number else _CALLS_FOR_FIRST_CASE))
        except Rejected as rejection:
            raise rejection.amended(before=f"For {case.name}:" if len(cases) > 1 else "") from None
    return checked


def _check_case(subject: Subject, audit: Audit, case: Case, calls: int) -> list[str]:
    subject.start(case)
    described = []
    for number in range(calls):
        if number >= 2 and not has_time_for(subject, calls=20):
            break
        call = subject.bench.new_call(case, "check")
        described = describe_inputs(call)
        try:
            subject.check(call)
        except Rejected as rejection:
            raise diagnose(subject, audit, call, rejection.without_frames()) from None
    if audit.by_distribution:
        check_distribution(subject)
    return described


def check_under_watch(subject: Subject, audit: Audit) -> None:
    """One call with fresh memory poisoned and guarded, and its draws recorded."""
    call = subject.bench.new_call(subject.case, "watch")
    try:
        answer = subject.check(call, "observed")
    except Rejected as rejection:
        raise diagnose(subject, audit, call, rejection.without_frames(), watched=True) from None
    by_luck = audit.stochastic and not audit.by_distribution and subject.case == subject.bench.task.cases[0]
    if by_luck and answer.draws and subject.bench.device.type == "cpu" and first_difference(audit.draws, answer.draws):
        subject.bench.warn(
            "rng_order",
            "Its draws equal the reference's only by luck of their size on the CPU. On a GPU they will differ.\n"
            f"{both_patterns(audit.draws, answer.draws)}\n{FUSING_HINT}",
        )


def has_time_for(subject: Subject, calls: int) -> bool:
    """A slow candidate gets fewer of the repeated checks, rather than a timeout."""
    return subject.memory.seconds * calls < subject.peer.seconds_left
