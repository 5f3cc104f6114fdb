"""What the tools return: short enough for a model to read whole."""

from kernelloop.record import Record

from ...sandbox.times import Speedup
from ...sandbox.verdict import Notice, Status, Verdict
from ..prompts.guidance import comparison, profile_lines
from ..wording import feedback_of

MOST_OUTPUT = 6000


class AttemptResult(Record):
    id: str
    state: str
    """`done` once there is a verdict. Until then, call `wait_for_verdict`."""
    status: Status | None = None
    code: str | None = None
    feedback: str
    speedup: dict[str, Speedup] | None = None
    """By baseline, with the 95% interval."""
    time_us: float | None = None
    device_speedup: dict[str, Speedup] | None = None
    """The same for the time on the GPU alone, without launching."""
    device_time_us: float | None = None
    parent: str | None = None
    against_parent: str | None = None
    profile: list[str] = []
    """Where the time goes, what limits it, and what to try next."""
    warnings: list[Notice] = []
    output: str = ""
    """What the candidate printed, `printf` in kernels included."""
    source: str | None = None


def result_of(attempt_id: str, verdict: Verdict, parent_id: str | None, parent: Verdict | None) -> AttemptResult:
    output = verdict.output
    if len(output) > MOST_OUTPUT:
        output = f"{output[: MOST_OUTPUT // 2]}\n[...]\n{output[-MOST_OUTPUT // 2 :]}"
    patterns = [error.pattern for error in verdict.errors if error.pattern and error.pattern not in verdict.feedback]
    return AttemptResult(
        id=attempt_id,
        state="done",
        status=verdict.status,
        code=verdict.code,
        feedback="\n".join([feedback_of(verdict), *(f"Where it is wrong: {pattern}" for pattern in patterns[:3])]),
        speedup=verdict.speedup,
        time_us=verdict.time_us,
        device_speedup=verdict.device_speedup,
        device_time_us=verdict.device_time_us,
        parent=parent_id,
        against_parent=parent and comparison(verdict, parent),
        profile=profile_lines(verdict),
        warnings=verdict.notices,
        output=output,
    )
