"""The result of one attempt, and the report on a problem. Stored as JSON, so fields are added and never renamed."""

import logging
from typing import Any, Literal, Self, get_args

from pydantic import model_validator

from kernelloop.errors import FaultOwner, KernelloopError
from kernelloop.record import Record

from ..problems.findings import Draw, DrawReport, OutputError
from ..runtime.manifest import Property
from .options import Options, Risk
from .times import CaseResult, KernelTime, Speedup

log = logging.getLogger(__name__)

CHECKER_VERSION = 3
"""Raised whenever the same candidate could get another verdict or time."""

Status = Literal[
    "correct",
    "incorrect",
    "compile_error",
    "runtime_error",
    "timeout",
    "invalid",
    "problem_error",
    "infra_error",
    "built",
]
CoverageStatus = Literal["held", "failed", "untested"]
UnguardedUse = Literal["upstream_layouts", "retained_graph", "two_forwards"]
"""Uses of autograd that show only after the forward call, where a guard has already chosen the kernel."""
AutogradUse = Literal[UnguardedUse, "frozen", "second_derivative"]
CoveredProperty = Literal[Property, AutogradUse]
CANDIDATE_FAILURES: tuple[Status, ...] = ("incorrect", "compile_error", "runtime_error", "timeout", "invalid")
EXIT_CODES: dict[FaultOwner, int] = {"candidate": 1, "problem": 2, "infrastructure": 3}
_ERROR_STATUS: dict[FaultOwner, Status] = {
    "candidate": "invalid",
    "problem": "problem_error",
    "infrastructure": "infra_error",
}


class Notice(Record):
    code: str
    message: str


class KernelResources(Record):
    """What the assembler reports of one compiled kernel."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int


class Diagnostic(Record):
    """An error tied to the candidate's file."""

    line: int | None
    message: str
    file: str | None = None
    """For a candidate of several files."""


class BuildReport(Record):
    """One extension that the candidate asked for."""

    name: str
    ok: bool
    cuda: bool
    path: str
    """Which way it was built, such as `split` or `stock`."""
    reason: str | None = None
    """Why a faster way was not taken."""
    cached: bool = False
    key: str | None = None
    """Its entry in the build cache. None if it may not be cached."""
    seconds: float
    kernels: list[KernelResources] = []
    notes: list[str] = []
    """What the assembler says may cost speed."""


class Environment(Record):
    """What a verdict was measured on."""

    device: str
    """`cpu` or `cuda:N`."""
    hardware: str
    """The model of the GPU or CPU. Times from different hardware are never ranked together."""
    arch: str | None = None
    """Compute capability, such as `9.0`."""
    memory_bytes: int | None = None
    cores: int | None = None
    """Multiprocessors of a GPU, or cores of a CPU."""
    bandwidth_gbps: float | None = None
    clock_mhz: int | None = None
    software: dict[str, str] = {}
    isolation: list[str] = []


class VerifiedCall(Record):
    """One case, as a guard must recognise it."""

    case: str
    init: dict[str, Any]
    modules: list[int]
    """Places in `Verified.modules`."""
    form: dict[str, str]
    sizes: dict[str, int | float]
    draws: bool


class Verified(Record):
    """What an export's guards are made from, together with the coverage."""

    modules: list[dict[str, Any]]
    """The classes, code, settings and shapes of weights of each reference that was built."""
    calls: list[VerifiedCall]
    stateful: bool
    default_tf32: bool = False
    """Whether the bound allowed for TF32 unasked, since cuDNN uses it by default."""


class Verdict(Record):
    status: Status
    code: str | None = None
    """The cause of a failure, such as `rng_order`."""
    feedback: str
    warnings: list[Notice] = []
    speedup: dict[str, Speedup] | None = None
    """By baseline, over all timed shapes."""
    time_us: float | None = None
    """The candidate's time for one call, over all timed shapes."""
    device_speedup: dict[str, Speedup] | None = None
    """As `speedup`, for the time on a GPU alone. The warning `no_device_time` says why there is none."""
    device_time_us: float | None = None
    cases: list[CaseResult] = []
    custom_share: float | None = None
    """The share of time spent in the candidate's own kernels."""
    checked_inputs: list[list[str]] = []
    """The arguments of each case that was checked, such as `input[0]: float32[4096, 64]`."""
    coverage: dict[str, dict[CoveredProperty, CoverageStatus]] = {}
    """For each case of a correct candidate, and each thing that a deployment can vary. Only what held is served."""
    verified: Verified | None = None
    errors: list[OutputError] = []
    diagnostics: list[Diagnostic] = []
    draws: DrawReport | None = None
    builds: list[BuildReport] = []
    output: str = ""
    """What the candidate printed, capped."""
    seed: int | None = None
    options: Options | None = None
    environment: Environment | None = None
    seconds: dict[str, float] = {}
    """Wall time by stage."""
    seconds_alone: float | None = None
    """How long it had the device to itself."""
    checker_version: int = CHECKER_VERSION

    @model_validator(mode="after")
    def _only_correct_is_timed(self) -> Self:
        if self.status != "correct" and any(x is not None for x in (self.speedup, self.time_us, self.device_speedup)):
            raise ValueError(f"a verdict of {self.status} cannot have a speed-up or a time")
        return self

    @property
    def owner(self) -> FaultOwner | None:
        """Whose fault it is, if anything went wrong."""
        if self.status in ("correct", "built"):
            return None
        if self.status == "infra_error":
            return "infrastructure"
        return "problem" if self.status == "problem_error" else "candidate"

    @property
    def ranked_speedup(self) -> Speedup | None:
        """Over eager, by what its options rank by, or else by the call."""
        by_device = self.options is not None and self.options.rank == "device"
        return ((by_device and self.device_speedup) or self.speedup or {}).get("eager")

    @property
    def notices(self) -> list[Notice]:
        """Its warnings, and that of its age."""
        if self.checker_version >= CHECKER_VERSION:
            return self.warnings
        message = "It was judged by an older checker, which missed some faults. Judge it again before you rely on it."
        return [*self.warnings, Notice(code="older_checker", message=message)]

    @property
    def failed_properties(self) -> set[CoveredProperty]:
        """In any case."""
        return {name for found in self.coverage.values() for name, status in found.items() if status == "failed"}

    @property
    def risks(self) -> list[Notice]:
        """The warnings that keep a correct candidate from winning a run, less those that its options accept."""
        accepted = {*self.options.accept_warnings} if self.options else set()
        # Hardly any fused backward has a second derivative, and few users take one.
        if self.failed_properties & {"inference", *get_args(AutogradUse)} == {"second_derivative"}:
            accepted.add("fragile_backward")
        return [x for x in self.warnings if self.status == "correct" and x.code in {*get_args(Risk)} - accepted]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.owner] if self.owner else 4 if self.status == "built" else 0


class VerdictError(Exception):
    """Ends an attempt with a verdict that is already made."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.feedback)
        self.verdict = verdict


def verdict_for(error: BaseException) -> Verdict:
    """The one place where an exception becomes a verdict. One that names no owner is a bug of ours."""
    if isinstance(error, VerdictError):
        return error.verdict
    if isinstance(error, KernelloopError):
        return Verdict(status=_ERROR_STATUS[error.owner], code=error.code, feedback=str(error))
    log.error("an attempt failed", exc_info=error)
    return Verdict(
        status="infra_error", code="internal", feedback=f"kernelloop failed: {type(error).__name__}: {error}"
    )


class ProblemReport(Record):
    """What the judge found on running a problem's reference: its audit, and facts for a proposer."""

    error: Notice | None = None
    """Set when the problem cannot be judged; the other fields may then be empty."""
    error_owner: FaultOwner | None = None
    """Whose fault the error is. Unset beside an error, it is the problem's."""
    warnings: list[Notice] = []
    cases: list[str] = []
    inputs: list[str] = []
    """Of the first case, such as `input[0]: float32[4096, 64]`."""
    outputs: list[str] = []
    stateful: bool = False
    tf32: bool = False
    """Whether the bound allows for TF32."""
    rng: str | None = None
    """The contract, for a stochastic problem."""
    draws: list[Draw] = []
    called: list[str] = []
    """The source of the functions that the reference calls, other than torch's and those in its own file."""
    compiled: list[str] = []
    """What `torch.compile` generates for the first case, if `Options.show_compiled` asked for it."""
    kernels: list[KernelTime] = []
    environment: Environment | None = None

    @classmethod
    def of_failure(cls, error: BaseException) -> Self:
        verdict = verdict_for(error)
        return cls(error=Notice(code=verdict.code or "internal", message=verdict.feedback), error_owner=verdict.owner)
