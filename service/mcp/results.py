"""What the MCP tools return: short enough for a model to read whole."""

from kernelloop.record import Record

from ...agent.prompts.guidance import comparison, profile_lines
from ...sandbox.verdict import Notice, Speedup, Status
from ..records.attempts import Attempt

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
    """Where the time goes."""
    warnings: list[Notice] = []
    output: str = ""
    """What the candidate printed, `printf` in kernels included."""
    source: str | None = None


def result_of(attempt: Attempt, parent: Attempt | None) -> AttemptResult:
    common = {"id": attempt.id, "state": attempt.state, "parent": attempt.parent, "source": attempt.source}
    verdict = attempt.verdict
    if verdict is None:
        stage = f" (stage: {attempt.stage})" if attempt.stage else ""
        return AttemptResult(feedback=f"No verdict yet{stage}. Call wait_for_verdict with this id.", **common)
    output = verdict.output
    if len(output) > MOST_OUTPUT:
        output = f"{output[: MOST_OUTPUT // 2]}\n[...]\n{output[-MOST_OUTPUT // 2 :]}"
    return AttemptResult(
        status=verdict.status,
        code=verdict.code,
        feedback=verdict.feedback,
        speedup=verdict.speedup,
        time_us=verdict.time_us,
        device_speedup=verdict.device_speedup,
        device_time_us=verdict.device_time_us,
        against_parent=comparison(verdict, parent.verdict) if parent and parent.verdict else None,
        profile=profile_lines(verdict),
        warnings=verdict.notices,
        output=output,
        **common,
    )


class ProblemList(Record):
    problems: dict[str, str]
    """The summary of each, by name."""
    left_out: int = 0
    """How many more there are. Narrow the list with `match`."""


class AddedProblem(Record):
    id: str
    name: str
    format: str


class Exported(Record):
    attempt: str
    folder: str
    files: list[str]
