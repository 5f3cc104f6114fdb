"""A study is one look at a workload: its profile, and perhaps a search for kernels that make all of it faster."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kernelloop.record import Line, Record, Request

from ..agent.ledger import Outcome
from ..agent.settings import RunSettings
from ..sandbox.times import Speedup
from .plans import Part, Plan, PlanResult
from .workload.messages import EntryPoint
from .workload.report import WorkloadProfile


class StudySettings(Request):
    """Safe to take from a request and to store: it names no path."""

    optimize: bool = False
    """False only profiles."""
    only: list[Line] = Field(default_factory=list, max_length=24)
    """The classes, or names, of the targets to work on. Empty leaves that to the profile."""
    frozen_weights: bool = False
    """The weights will never change, so a kernel may fold them."""
    eager_only: bool = False
    """Neither time nor ship `torch.compile`."""
    memory_gib: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """For training: the most GiB that a plan may take at its peak."""
    resume: bool = False
    """Take up each target's latest run."""
    search: RunSettings = RunSettings()
    """Its limits are for all targets together, and its `seconds` for the whole study."""

    @model_validator(mode="before")
    @classmethod
    def _follow_baselines(cls, given: Any) -> Any:
        """To name the baselines, and leave `compile` out, says `eager_only` too."""
        with suppress(KeyError, TypeError):
            return {"eager_only": "compile" not in given["search"]["options"]["baselines"]} | given
        return given


class Recipe(Record):
    """With the kept kernels, all that a package is made from."""

    plan: Plan
    entries: list[EntryPoint] = []
    compile_cache: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None


class Decision(Record):
    """What came of one target."""

    target: str
    class_name: str
    kept: bool = False
    """Its kernel is in the plan that is shipped."""
    reason: str
    run: str | None = None
    attempt: str | None = None
    """The run's winner."""
    alone: Speedup | None = None
    """Of the target's own calls."""
    gain: Speedup | None = None
    """Of the whole run, against the kernels that were kept before it."""
    served: float | None = None
    """The share of its calls that the kernel served, first calls included."""


class EndToEnd(Record):
    """The package, over each baseline."""

    eager: Speedup
    compile: Speedup | None = None
    """Over the fastest plan that is only `torch.compile`. Null if none was timed."""


class StudyProgress(Record):
    step: str = "starting"
    """What it is doing now."""
    run: str | None = None
    """The search that is underway."""
    profile: WorkloadProfile | None = None
    decisions: list[Decision] = []
    plans: list[PlanResult] = []
    plan: str | None = None
    """The name of the best so far, which is `eager` with no gain."""
    recipe: Recipe | None = None
    end_to_end: EndToEnd | None = None
    """Null with no gain."""
    compile_mode: str | None = None
    """That of the peer in `end_to_end`."""
    sources: dict[Part, Speedup] = {}
    """The factor that each part of the plan gives."""
    cuda_graphs: Speedup | None = None
    """Theirs among the `sources`. Null where they are not used."""
    startup_seconds: float | None = None
    """For `build` and `accelerate`, in a new process on this machine."""
    seconds_before: float | None = None
    seconds_after: float | None = None
    shares_after: dict[str, float] = {}
    """By target, for a plan of kernels alone. A target inside a kept one has none."""
    error: float | None = None
    """The outputs' largest error as a share of their size, and below it the bound."""
    error_bound: float | None = None
    notes: list[str] = []
    outcome: Outcome | None = None
    """Set once it has ended."""

    @property
    def shipped(self) -> Recipe:
        """A study that was stored before there were plans has its kernels, and perhaps graphs."""
        kernels = tuple(each.target for each in self.kept)
        return self.recipe or Recipe(plan=Plan(kernels=kernels, cuda_graphs=self.cuda_graphs is not None))

    @property
    def kept(self) -> list[Decision]:
        return [each for each in self.decisions if each.kept]


class Study(Record):
    id: str
    state: Literal["running", "stopping", "interrupted", "done"]
    workload: str
    problem_id: str
    hosted: bool
    settings: StudySettings
    progress: StudyProgress
    submitter: str
    created_at: datetime

    @property
    def result(self) -> str:
        """How it stands, in a word or two."""
        if (outcome := self.progress.outcome) is None:
            return self.state
        if outcome.result != "no gain":
            return outcome.result
        return "faster" if self.progress.end_to_end else "no gain" if self.settings.optimize else "profiled"
