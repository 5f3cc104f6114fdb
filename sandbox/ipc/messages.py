"""What the worker, the judge and the runners say to each other. Each message is checked on arrival."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from ...problems.findings import Draw
from ...problems.spec import Problem, ProblemSettings
from ..options import Options
from ..verdict import Environment, KernelTime
from .tracebacks import shortened

RunnerRole = Literal["candidate", "spare", "sanitized", "counted", "eager", "compile"]
"""A `spare` becomes the next attempt's `candidate`."""
CallMode = Literal["plain", "timed", "empty", "observed", "profiled", "counted"]
"""`empty` does all that `timed` does but call the model. `observed` records draws, and poisons and guards memory."""


class StagedProblem(BaseModel):
    """A problem that the worker has written to `folder`, and where it is to run."""

    folder: Path
    name: str
    format: str
    entry: str
    files: list[str]
    settings: ProblemSettings
    device: Literal["cpu", "cuda"]
    timing_core: int | None = None
    """Runners on a GPU all launch from this core while they are timed."""

    def problem(self) -> Problem:
        files = {name: (self.folder / name).read_bytes() for name in self.files}
        return Problem(name=self.name, format=self.format, entry=self.entry, files=files)


class JudgeRequest(BaseModel):
    """From the worker to a judge."""

    staged: StagedProblem
    options: Options
    source: str | None
    """None asks for a report on the problem."""
    secret: int
    environment: Environment
    memory_bytes: int


class CallRequest(BaseModel):
    seed: int
    inputs: Any
    output_start: int
    output_end: int
    output_bytes: int


class CallResult(BaseModel):
    nanoseconds: int = Field(gt=0, lt=10**14)
    host_nanoseconds: int = Field(ge=0, lt=10**14)
    """Until `forward` returned. The rest was spent waiting for the device."""
    output: Any
    generators: tuple[int, str, int] | None = None


class CallReply(BaseModel):
    results: list[CallResult]
    waited_nanoseconds: int = Field(default=0, ge=0, lt=10**14)
    """How long its threads were ready to run and had no core."""
    draws: list[Draw] = []
    overrun: str | None = Field(default=None, max_length=1000)
    kernels: list[KernelTime] | None = Field(default=None, max_length=200)


class WeightsReply(BaseModel):
    replaced: list[str]


class Failure(BaseModel):
    """An exception in a runner."""

    status: Literal["compile_error", "runtime_error", "invalid"]
    code: str = Field(pattern=r"^[a-z_]{1,40}$")
    message: Annotated[str, AfterValidator(lambda text: shortened(text, 8000))]
    line: int | None = None
