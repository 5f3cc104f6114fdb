"""The interface through which the loop submits attempts and records its run.

The ledger holds all that a resume needs.
"""

from typing import Literal, NamedTuple, Protocol

from pydantic import Field

from kernelloop.errors import FaultOwner
from kernelloop.record import Record

from ..problems.spec import Problem
from ..sandbox.options import Options, Stage
from ..sandbox.verdict import ProblemReport, Verdict
from .settings import RunSettings
from .turns import Turn

Origin = Literal["user", "builtin", "starter", "tuner", "model", "confirmation"]
Ending = Literal[
    "attempts",
    "seconds",
    "tokens",
    "dollars",
    "target",
    "plateau",
    "exhausted",
    "stopped",
    "refused",
    "error",
    "unmeasured",
]
"""The limit that was reached, or: nothing left to try, stopped by someone, the fault of the problem or set-up, ours,
something correct that the machine was too noisy to time."""
_EXIT_CODES: dict[Ending, int] = {"refused": 2, "error": 3, "unmeasured": 3, "stopped": 130}
PROPOSAL_TAKEN = "proposal_taken"
"""The code of the error that shows a loop that another one drives its run."""


def ending_for(owner: FaultOwner | None) -> Ending:
    """How a run ended, given whose fault ended it."""
    return "error" if owner == "infrastructure" else "refused"


class Extras(Record):
    """What a model asked of one attempt, beyond the run's options."""

    stop_after: Literal["build", "check"] | None = None
    against_compile: bool = False
    sanitize: bool = False
    counters: bool = False

    def applied_to(self, options: Options) -> Options:
        asked = self.model_dump(exclude_defaults=True, exclude={"against_compile"})
        return options.model_copy(update=asked | ({"baselines": ("eager", "compile")} if self.against_compile else {}))


class Reservation(Record):
    """What a request to a model could cost. It is on record until the reply is, so that a kill loses no cost."""

    ticket: str = Field(pattern=r"^[0-9a-f]{1,32}$")
    label: str = Field(max_length=200)
    input_tokens: int = Field(ge=0, lt=2**31)
    output_tokens: int = Field(ge=0, lt=2**31)


class Winner(Record):
    problem: str
    attempt: str
    ratio: float
    hardware: str
    source: str


class Memory(Record):
    """What earlier work has to offer a problem."""

    winners: list[Winner] = []
    """Of the most similar problems first."""
    failures: list[str] = []
    """Each kind that was met at this problem or those, in a line."""


class Proposal(Record):
    """One step of a run. It is saved before it is evaluated, so a reply is paid for once."""

    number: int
    """Its place in the run, from 1."""
    origin: Origin
    """A `confirmation` judges an earlier source again, on new inputs, at the end of the run."""
    label: str
    """A few words on what is tried, such as `CUDA graph` or `repair of 3`."""
    parent: str | None = None
    """The id of the attempt that it repairs, refines or confirms."""
    source: str | None = None
    """The candidate. None if the reply held none."""
    skipped: str | None = None
    """Why it is not evaluated, such as being a repeat. The proposer is told this."""
    prompt: str | None = None
    reply: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of the input that was read from the cache."""
    cost: float | None = None
    """In dollars, at the user's prices."""
    ticket: str | None = Field(default=None, pattern=r"^[0-9a-f]{1,32}$")
    """The reservation that it settles."""
    conversation: int | None = None
    """From 1, for a turn and for the candidates that its calls sent."""
    turn: Turn | None = None
    call: int | None = None
    """Which call of its conversation's latest turn sent this candidate, from 0."""
    extras: Extras = Extras()
    seconds: float = 0.0
    """How long the run had been going, pauses left out."""


class Entry(Record):
    """A proposal, and what has become of it so far."""

    proposal: Proposal
    attempt: str | None = None
    verdict: Verdict | None = None


class Outcome(Record):
    """How a run ended."""

    ending: Ending
    message: str
    """One or two sentences for the user."""
    best: str | None = None
    """The id of the attempt that confirmed the winner. None if no gain was confirmed."""
    seconds: float = 0.0

    @property
    def result(self) -> Literal["stopped", "failed", "unmeasured", "winner", "no gain"]:
        """Only a search that reached its end, and could time what it found, can say that there is no gain."""
        if self.ending in ("refused", "error"):
            return "failed"
        return "winner" if self.best else self.ending if self.ending in ("stopped", "unmeasured") else "no gain"

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.ending, 0)


class Progress(NamedTuple):
    stage: Stage | None
    verdict: Verdict | None


class Ledger(Protocol):
    """One run's records, and its way to a device. Every method may be called from any thread."""

    @property
    def run_id(self) -> str: ...

    @property
    def problem(self) -> Problem: ...

    @property
    def settings(self) -> RunSettings: ...

    def device_kinds(self) -> set[str]:
        """Which of `cpu` and `cuda` there are to judge on."""
        ...

    def describe(self, *, compiled: bool = False) -> ProblemReport:
        """The run's problem, as found on the run's device. `compiled` adds what `torch.compile` makes of it."""
        ...

    def memory(self, device_kind: str) -> Memory: ...

    def reserve(self, reservation: Reservation) -> None:
        """Durable on return. Saving a proposal with its ticket clears it."""
        ...

    def abandoned(self) -> list[Reservation]:
        """The reservations that an earlier process left behind."""
        ...

    def entries(self) -> list[Entry]:
        """Everything saved so far, by number."""
        ...

    def save(self, proposal: Proposal) -> None:
        """Durable on return. Saving it again changes nothing, and another of its number raises `PROPOSAL_TAKEN`."""
        ...

    def submit(self, proposal: Proposal, options: Options) -> str:
        """Queue a saved proposal's source as an attempt of this run, under its parent, and return the id at once.

        Submitting it again returns the same attempt and sees that it gets judged, even if the process that was
        judging it died. An attempt that was cancelled or ended in `infra_error` is replaced by a new one.
        """
        ...

    def wait(self, attempt: str, timeout: float) -> Progress:
        """Return when there is a verdict, or after `timeout` seconds."""
        ...

    def cancel(self, attempt: str) -> None: ...

    def is_withdrawn(self, attempt: str) -> bool:
        """Whether its kernel has failed in a verification, in this run or outside it."""
        ...

    def stop_requested(self) -> bool:
        """Whether someone has asked this run to stop. Called about once a second, so it also shows a run is alive."""
        ...

    def finish(self, outcome: Outcome) -> None: ...
