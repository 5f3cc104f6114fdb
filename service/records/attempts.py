"""Attempts, as they are submitted and shown."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from kernelloop.record import Line, Record, Request

from ...sandbox.options import Options, Rank, Stage
from ...sandbox.ranking import best_first
from ...sandbox.times import Speedup
from ...sandbox.verdict import CHECKER_VERSION, Status, Verdict
from .common import State

MAX_BATCH = 1000

LabelKey = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_./-]{1,64}$")]
Labels = Annotated[dict[LabelKey, Line], Field(max_length=32)]

Evidence = Literal["reported", "reproducible", "verified", "replicated"]
RecheckFinding = Literal["failed_again", "slower_again"]


class Details(Request):
    """What an attempt may carry besides its problem, source and options."""

    parent: Line | None = None
    """The id of the attempt that this one was made from."""
    labels: Labels = Field(default_factory=dict)
    priority: int = Field(default=0, ge=-100, le=100)
    """Higher goes first. Within one priority, tokens take turns."""
    hardware: Line | None = None
    """Run only on a device whose model has this in its name, such as `H100`."""
    licence: Line | None = None
    """Of the source, such as `MIT`."""
    fresh: bool = False
    """Measure it anew, even if an identical submission is waiting or running."""


class Submission(Details):
    """One attempt to judge."""

    problem: Line
    """An id, a name, or `name@version`."""
    source: str
    options: Options = Options()


class Technique(Record):
    """A way of writing kernels, and the line that shows it."""

    tag: str
    value: str | None = None
    line: int
    text: str


class Verification(Record):
    """A later measurement of an attempt, on new inputs."""

    attempt: str
    """The attempt that measured it again."""
    held: bool | None = None
    """Unset until there is a verdict, and when that verdict says nothing of the candidate."""
    reason: str | None = None


class AttemptSummary(Record):
    """An attempt as a list shows it."""

    id: str
    state: State
    stage: Stage | None = None
    """How far a running attempt has come."""
    problem: str
    problem_id: str
    digest: str
    """SHA-256 of the source."""
    status: Status | None = None
    code: str | None = None
    hardware: str | None = None
    """What it was measured on."""
    variant: str = ""
    """The settings that change the problem, such as other sizes, as JSON. Only equal variants are ranked together."""
    checker_version: int | None = None
    """Of the rules that it was judged by. Results of different versions are not ranked together."""
    time_us: float | None = None
    ratio: float | None = None
    """The speed-up over eager, with its interval in `low` and `high`."""
    low: float | None = None
    high: float | None = None
    device_time_us: float | None = None
    device_ratio: float | None = None
    """The same for the time on the GPU alone."""
    device_low: float | None = None
    device_high: float | None = None
    evidence: Evidence | None = None
    """Derived from the verdict and from verifications. Nobody can claim it."""
    doubt: RecheckFinding | None = None
    """What measuring it again found. One that has failed leads nothing, and cannot be exported."""
    weak_problem: bool = False
    """Its problem cannot tell right from wrong, so its gain may mean nothing."""
    parent: str | None = None
    run: str | None = None
    batch: str | None = None
    verifies: str | None = None
    """The attempt that this one measures again."""
    shares: str | None = None
    """The identical attempt whose verdict this one was given."""
    submitter: str
    """The name of the token."""
    created_at: datetime
    finished_at: datetime | None = None

    def speedup_by(self, rank: Rank) -> Speedup | None:
        ratio, low, high = (
            (self.ratio, self.low, self.high)
            if rank == "call"
            else (self.device_ratio, self.device_low, self.device_high)
        )
        return Speedup(ratio=ratio, low=low, high=high) if ratio and low and high else None

    @property
    def is_usable(self) -> bool:
        return self.status == "correct" and self.doubt != "failed_again"

    @property
    def is_verified(self) -> bool:
        """A measurement that bears out an earlier one shares its standing."""
        return self.doubt is None and (
            self.evidence in ("verified", "replicated") or bool(self.verifies and self.is_usable)
        )

    def ranked_ratio(self, rank: Rank) -> float:
        """By the call where it has no time on the device, and 0 where it has no time."""
        return (rank == "device" and self.device_ratio) or self.ratio or 0

    @property
    def by_older_checker(self) -> bool:
        return (self.checker_version or CHECKER_VERSION) < CHECKER_VERSION

    @property
    def ranking_key(self) -> tuple[object, ...]:
        """Attempts with equal keys may be ranked together."""
        return self.problem_id, self.hardware, self.variant, self.checker_version


def ranked(timed: Iterable[AttemptSummary], rank: Rank) -> list[AttemptSummary]:
    return best_first(timed, lambda each: each.speedup_by("call"), lambda each: each.speedup_by("device"), rank)


class Attempt(AttemptSummary):
    verdict: Verdict | None = None
    """Set once `state` is `done`."""
    options: Options
    labels: dict[str, str] = Field(default_factory=dict)
    licence: str | None = None
    techniques: list[Technique] = Field(default_factory=list)
    verifications: list[Verification] = Field(default_factory=list)
    source: str | None = None
    """Only on request. It is the text that was judged: line ends are normalised and a Markdown fence is removed."""


class AttemptFilter(Request):
    """Every field that is set must match."""

    problem: Line | None = None
    """An id, or a name for all its versions."""
    problem_digest: Line | None = None
    """One version of a problem, under whatever name."""
    state: State | None = None
    status: Status | Literal["failed", "cancelled"] | None = None
    """`failed` is any status that is the candidate's fault. After a failed recheck, a kernel is `failed` too."""
    hardware: Line | None = None
    tag: Line | None = None
    """A technique, such as `shared-memory`."""
    label: list[Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_./-]{1,64}=[^\x00-\x1f\x7f]{1,200}$")]] = Field(
        default_factory=list, max_length=8
    )
    """`key=value`."""
    run: Line | None = None
    batch: Line | None = None
    parent: Line | None = None
    digest: Line | None = None
    submitter: Line | None = None


class Tally(Record):
    """Attempts by what came of them."""

    correct: int = 0
    failed: int = 0
    cancelled: int = 0
    other: int = 0
    """Unfinished, only built, or ended by a fault of the problem or the machine."""

    @property
    def total(self) -> int:
        return self.correct + self.failed + self.cancelled + self.other


class Batch(Record):
    id: str
    state: Literal["running", "done"]
    done: int
    attempts: list[AttemptSummary]
    """In the order in which they were sent."""
