"""A study is one look at a workload: its profile, and perhaps a search for kernels that make all of it faster."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from kernelloop.record import Line, Record, Request

from ..agent.ledger import Outcome
from ..agent.settings import RunSettings
from ..sandbox.times import Speedup
from .workload.report import WorkloadProfile


class StudySettings(Request):
    """Safe to take from a request and to store: it names no path."""

    optimize: bool = False
    """False only profiles."""
    only: list[Line] = Field(default_factory=list, max_length=24)
    """The classes, or names, of the targets to work on. Empty leaves that to the profile."""
    frozen_weights: bool = False
    """The weights will never change, so a kernel may fold them."""
    resume: bool = False
    """Take up each target's latest run."""
    search: RunSettings = RunSettings()
    """Its limits are for all targets together."""


class Decision(Record):
    """What came of one target."""

    target: str
    class_name: str
    kept: bool = False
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
    """The exported package in a new process, over each baseline."""

    eager: Speedup
    compile: Speedup | None = None
    """Over the best mode. Null if `torch.compile` failed, passed its time limit, or was left out."""


class StudyProgress(Record):
    step: str = "starting"
    """What it is doing now."""
    profile: WorkloadProfile | None = None
    decisions: list[Decision] = []
    end_to_end: EndToEnd | None = None
    """Null with no gain."""
    compile_mode: str | None = None
    cuda_graphs: Speedup | None = None
    """What graphs add to the kernels' gain. Null where they are not used."""
    seconds_before: float | None = None
    seconds_after: float | None = None
    shares_after: dict[str, float] = {}
    """By target, with the kernels and without graphs. A target inside a kept one has none."""
    error: float | None = None
    """The outputs' largest error as a share of their size, and below it the bound."""
    error_bound: float | None = None
    notes: list[str] = []
    outcome: Outcome | None = None
    """Set once it has ended."""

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
