"""What the worker, the judge and the runners say to each other. Each message is checked on arrival."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field

from ...problems.blobs import FileSet, content_at
from ...problems.findings import Draw, Weight
from ...problems.rng.noise_plans import NoisePlan
from ...problems.spec import Problem, ProblemSettings
from ..options import Options, Stage
from ..times import KernelTime
from ..verdict import Diagnostic, Environment
from .tracebacks import shortened

RunnerRole = Literal["candidate", "spare", "sanitized", "counted", "eager", "compile"]
"""A `spare` becomes the next attempt's `candidate`."""
CallMode = Literal["plain", "observed", "profiled", "counted", "late_inputs", "busy_default"]
"""`observed` records draws, and poisons and guards memory. The last two are calls on a side stream."""
GpuAccess = Literal["none", "shared", "reserved", "timing", "alone"]
"""To a GPU. `shared` is for checks, and gives way to any `timing`. So does `reserved`, in which a large problem draws
its weights, one such problem at a time. `alone` lasts for the rest of the attempt."""
Seeding = Literal["none", "torch", "all"]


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
        files = FileSet({name: content_at(self.folder / name) for name in self.files})
        return Problem(name=self.name, format=self.format, entry=self.entry, files=files)


class Message(BaseModel):
    """Its class names the verb. Each direct subclass is a family, which one kind of process receives."""

    def to_wire(self) -> dict[str, Any]:
        return {"verb": type(self).__name__, "body": self.model_dump()}

    @classmethod
    def from_wire(cls, message: dict[str, Any]) -> Self:
        """Raises `ValueError` unless it is a whole message of this family."""
        for kind in cls.__subclasses__():
            if kind.__name__ == message.get("verb"):
                return kind.model_validate(message.get("body"))
        raise ValueError(f"unknown message: {str(message)[:200]}")


class JudgeRequest(BaseModel):
    """From the worker to a judge."""

    staged: StagedProblem
    options: Options
    source: str | None
    """None asks for a report on the problem."""
    secret: int
    environment: Environment
    memory_bytes: int
    can_count: bool = False
    """Whether Nsight Compute is installed, and can run confined."""
    alone: bool
    """Otherwise the device is shared, and the judge asks for what it needs."""
    traits: str | None = None
    """From an earlier judge of this problem on this device."""


class ToWorker(Message):
    """From a judge."""


class Alive(ToWorker): ...


class NeedsTime(ToWorker):
    """The judge may be silent for this much longer."""

    seconds: float


class StageReached(ToWorker):
    stage: Stage


class Hold(ToWorker):
    """Asks for this kind of access to the GPU. The reply comes once it is granted."""

    access: GpuAccess
    slices: int = 1
    """Each stands for a share of the GPU's memory."""


class IsDeviceWanted(ToWorker):
    """The reply's `wanted` says whether another attempt waits to be timed."""


class BuildWanted(ToWorker):
    """Passes on a runner's `BuildRequest`, unread. The reply goes back to that runner."""

    request: str


class StartRunner(ToWorker):
    """The reply carries the runner's sockets."""

    role: RunnerRole


class PromoteSpare(ToWorker):
    """Makes the spare runner the candidate's. The reply comes once it has what the first pass compiled."""


class EndRunner(ToWorker):
    """Ends a runner. The reply says how it finished."""

    role: RunnerRole
    grace: float


class Done(ToWorker):
    """The attempt's result. The candidate's runner may still be there, and the judge ends it next."""

    result: str
    """A `Verdict` or a `ProblemReport`, as JSON."""
    traits: str | None = None
    """What the audit found. The worker keeps it, unread, for later judges of this problem."""


class Rested(ToWorker):
    """An attempt's last message."""

    can_go_on: bool


class Failed(ToWorker):
    """The worker ends this judge, since its state can no longer be trusted."""

    verdict: str


class ToRunner(Message):
    """From a judge, or for a first pass from the worker. The reply is a claim, and is checked as one."""


class Open(ToRunner):
    staged: StagedProblem
    role: RunnerRole


class FindBuilds(ToRunner):
    staged: StagedProblem
    source: str
    arch: str | None


class LoadCandidate(ToRunner):
    source: str


class OtherConstants(BaseModel):
    """Weights that would start as one of these values start otherwise."""

    values: list[float]
    uniform: bool
    also: list[str]
    """Tensors of the candidate's that stand for such weights, though it keeps them as something else."""


class BuildModel(ToRunner):
    init: dict[str, Any]
    seed: int
    constants: OtherConstants | None = None


class AttachArena(ToRunner):
    """Comes with the arena's descriptor."""

    size: int


class AttachSignals(ToRunner):
    """Comes with their descriptor. The reply says why a stream cannot wait for them, if it cannot."""


class TimeLaunch(ToRunner):
    """The reply is the seconds that it takes to launch a kernel that does nothing, and to wait for it."""


class PrepareBurst(ToRunner):
    """All that can be done before the inputs have values. This and `EndBurst` are outside the judge's clock."""

    inputs: list[Any]
    """Of each call, or with a `pitch`, of the first."""
    pitch: int | None
    seeds: list[int]
    seeding: Seeding
    output_start: int
    output_end: int
    copy_inputs: bool
    copy_outputs: bool
    """The model reuses its buffers."""
    rehearsal: bool = False
    """The calls do not wait for the GPU, since on a shared one each wait is for a change of process."""
    gated: bool
    """The calls are queued behind a gate, and none is waited for."""
    empty: bool
    """Does all but call the model, whose last results stand in."""


class RunBurst(ToRunner):
    """On the CPU, `{"finished": true}` comes before the results are copied. The reply is a `BurstReply`."""


class EndBurst(ToRunner):
    """The reply is a `BurstEnd`."""


class Rest(ToRunner):
    """Tells a baseline to free memory between attempts. The reply says whether it kept its model."""


class ReadCompiled(ToRunner):
    """The reply is the source of each graph that Inductor has compiled."""


class AdoptWeights(ToRunner):
    """The reply is a `WeightsReply`."""


class ChangeWeights(ToRunner):
    """The reply is a `ChangedWeights`."""

    weights: list[Weight]


class RunCall(ToRunner):
    """The reply is a `CallReply`."""

    seed: int
    inputs: Any
    output_start: int
    output_end: int
    mode: CallMode
    copy_inputs: bool
    guard_bytes: int
    """Of the poison behind each input, how much goes with a copy."""
    plan: NoisePlan | None = None


class CallReply(BaseModel):
    results: Any
    """What it returned, and what its arguments hold now."""
    generators: tuple[int, str, int] | None = None
    draws: list[Draw] = []
    overrun: str | None = Field(default=None, max_length=1000)
    overwritten: list[Annotated[str, Field(max_length=1000)]] = []
    """Results of earlier calls that have changed since."""
    kernels: list[KernelTime] | None = Field(default=None, max_length=200)


class BurstReply(BaseModel):
    """A runner's report on a burst. It holds no time that counts: the judge measures those."""

    results: list[Any] = []
    stacked: Any = None
    """In place of `results`: see `write_stacked`."""
    quickest: int | None = Field(default=None, ge=0)
    """A call that was suspiciously quick."""
    call_seconds: float = Field(default=0, ge=0)
    """In a rehearsal, of its quicker calls. In a timed burst on the CPU, their mean."""


class BurstEnd(BaseModel):
    waited_nanoseconds: int = Field(ge=0, lt=10**14)
    """How long its threads were ready to run and had no core."""


class WeightsReply(BaseModel):
    replaced: list[str]
    names_match: bool = False


class ChangedWeights(BaseModel):
    digests: dict[str, str]
    """Of what each tensor held before, by its name."""


class Failure(BaseModel):
    """An exception in a runner."""

    status: Literal["compile_error", "runtime_error", "invalid"]
    code: str = Field(pattern=r"^[a-z_]{1,40}$")
    message: Annotated[str, AfterValidator(lambda text: shortened(text, 8000))]
    line: int | None = None
    file: str | None = Field(default=None, max_length=1000)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [Diagnostic(line=self.line, message=self.message, file=self.file)] if self.line else []
