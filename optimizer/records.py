"""A study is one look at a workload: its profile, and perhaps a search for kernels that make all of it faster."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from kernelloop.record import Line, Record, Request

from ..agent.ledger import Outcome
from ..agent.settings import RunSettings
from ..sandbox.times import Speedup
from .plans import Part, Plan, PlanResult
from .workload.messages import Agreement, EntryPoint
from .workload.report import WorkloadProfile

BEING_COMPILED = "It is being compiled, or started."
CacheDigest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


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
    """Go on with the caller's latest study of this workload. It keeps the settings that are not given again."""
    search: RunSettings = RunSettings()
    """Its limits are for all targets together, and its `seconds` for the whole study."""

    @model_validator(mode="before")
    @classmethod
    def _follow_baselines(cls, given: Any) -> Any:
        """To name the baselines, and leave `compile` out, says `eager_only` too."""
        with suppress(KeyError, TypeError):
            return {"eager_only": "compile" not in given["search"]["options"]["baselines"]} | given
        return given

    def amended_by(self, given: "StudySettings") -> "StudySettings":
        """These settings, with those that `given` does not leave at their defaults."""
        merged, changes = self.model_dump(), given.model_dump(exclude_defaults=True, exclude={"resume"})
        search = changes.pop("search", {})
        # `eager_only` says all that the baselines do.
        options = {name: value for name, value in search.pop("options", {}).items() if name != "baselines"}
        merged["search"] |= search | {"options": merged["search"]["options"] | options}
        return StudySettings.model_validate(merged | changes)


class Recipe(Record):
    """With the kept kernels, all that a package is made from."""

    plan: Plan
    entries: list[EntryPoint] = []
    compile_cache: CacheDigest | None = None


class PlanTrial(Record):
    """A plan that has been tried to its end. A study that goes on does not race it again."""

    plan: Plan
    is_out: bool
    """It failed, or changed the outputs."""
    speedup: Speedup | None = None
    seconds: float = 0.0
    agreement: Agreement = Agreement()
    peak_bytes: int | None = None
    is_covered: bool = False
    compile_cache: CacheDigest | None = None


class TargetSearch(Record):
    """A target's run, and what that had spent when it last ended."""

    run: Line
    outcome: Outcome | None = None
    attempts: int = 0
    tokens: int = 0
    dollars: float = 0.0

    @property
    def is_cut_short(self) -> bool:
        return self.outcome is None or self.outcome.result in ("stopped", "failed", "unmeasured")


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
    chosen: list[str] | None = None
    """The names of the targets that are worth a search, in order. Null until the profile has shown them."""
    searches: dict[str, TargetSearch] = {}
    """By target."""
    decisions: list[Decision] = []
    trials: list[PlanTrial] = []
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
    seconds_used: float = Field(default=0, ge=0, allow_inf_nan=False)
    """Pauses are left out."""
    resumed_at: datetime | None = None
    """When someone last resumed it. Runs that had ended before then are reopened."""
    outcome: Outcome | None = None
    """Set once it has ended."""

    def ended(self, outcome: Outcome) -> "StudyProgress":
        """As it is left by an end that comes from outside the study."""
        outcome = outcome.model_copy(update={"seconds": self.seconds_used})
        changes = {"step": "done", "run": None, "outcome": outcome}
        return self.without_compiling("The study ended first.").model_copy(update=changes)

    def without_compiling(self, reason: str) -> "StudyProgress":
        """With this reason for the plans that were being compiled."""
        plans = [x.model_copy(update={"reason": reason}) if x.reason == BEING_COMPILED else x for x in self.plans]
        return self.model_copy(update={"plans": plans})

    def resumed(self, *, has_new_settings: bool) -> "StudyProgress":
        """Ready to go on. Runs are always kept, and the rest where its settings and its timings still hold."""
        searches = {x.target: TargetSearch(run=x.run) for x in self.decisions if x.run} | self.searches
        ending, now = self.outcome and self.outcome.ending, datetime.now(UTC)
        if has_new_settings or self.chosen is None or ending == "unmeasured":
            return StudyProgress(searches=searches, resumed_at=now)
        settled = [x for x in self.decisions if x.run and x not in self.cut_short]
        changes = {"step": "starting", "run": None, "outcome": None, "notes": [], "decisions": settled}
        seconds_used = 0 if ending == "seconds" else self.seconds_used
        return self.model_copy(update=changes | {"resumed_at": now, "seconds_used": seconds_used})

    @property
    def shipped(self) -> Recipe:
        """A study that was stored before there were plans has its kernels, and perhaps graphs."""
        kernels = tuple(each.target for each in self.kept)
        return self.recipe or Recipe(plan=Plan(kernels=kernels, cuda_graphs=self.cuda_graphs is not None))

    @property
    def cut_short(self) -> list[Decision]:
        """Those whose search has no winner, and did not reach its end."""
        unwon = (x for x in self.decisions if x.run and not x.attempt)
        return [x for x in unwon if (search := self.searches.get(x.target)) and search.is_cut_short]

    @property
    def has_work_left(self) -> bool:
        if self.outcome is None or self.outcome.ending == "seconds":
            return True
        return self.outcome.result in ("stopped", "failed", "unmeasured") or bool(self.cut_short)

    @property
    def kept(self) -> list[Decision]:
        return [each for each in self.decisions if each.kept]


class Study(Record):
    id: str
    state: Literal["running", "stopping", "interrupted", "done"]
    """`interrupted`: the command that carried it out has gone silent. A hosted one goes on by itself."""
    waits_for: str | None = None
    """Set while a hosted study has no worker: what it is waiting for."""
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
            return "queued" if self.waits_for and self.state == "running" else self.state
        if outcome.result != "no gain":
            return outcome.result
        if self.progress.end_to_end:
            return "faster"
        return "out of time" if outcome.ending == "seconds" else "no gain" if self.settings.optimize else "profiled"

    @property
    def can_resume(self) -> bool:
        return self.state in ("done", "interrupted") and self.progress.has_work_left
