"""Runs of the loop, as the service shows them."""

from datetime import datetime
from typing import Literal

from kernelloop.record import Record

from ...agent.ledger import Outcome, Proposal, Reservation
from ...agent.settings import RunSettings
from .attempts import AttemptSummary


class Run(Record):
    id: str
    state: Literal["running", "stopping", "interrupted", "done"]
    """`interrupted`: its loop has gone silent. It can be resumed, and a hosted one resumes by itself."""
    problem: str
    problem_id: str
    hardware: str
    """All its attempts run on this model of device."""
    hosted: bool
    """Whether the loop runs in the server, and not in a client."""
    study: str | None = None
    """The study whose search it is."""
    settings: RunSettings
    outcome: Outcome | None = None
    proposals: int
    judged: int
    """Attempts with a verdict on the candidate: not those that were cancelled, or met a fault of ours."""
    tokens: int
    cost: float | None = None
    """In dollars, at the run's prices."""
    best: AttemptSummary | None = None
    """The best so far. Once the run is done, the attempt that confirmed the winner, if there is one."""
    underway: list[Reservation] = []
    """The requests to its model that have no reply yet."""
    submitter: str
    created_at: datetime
    finished_at: datetime | None = None

    @property
    def winner(self) -> AttemptSummary | None:
        """Or the best so far, if that is a gain."""
        found = self.best and (self.best.speedup_by(self.settings.options.rank) or self.best.speedup_by("call"))
        return self.best if self.best and self.best.is_usable and found and found.is_gain else None

    @property
    def result(self) -> str:
        """How it stands, in a word or two."""
        if self.outcome is None:
            return "waiting for its model" if self.state == "running" and self.underway else self.state
        return "winner withdrawn" if self.outcome.result == "winner" and not self.winner else self.outcome.result

    @property
    def can_resume(self) -> bool:
        return self.result in ("stopped", "failed", "unmeasured") or (self.state == "interrupted" and not self.hosted)

    @property
    def asked_a_command(self) -> bool:
        """Which one is never stored."""
        return self.tokens > 0 and self.settings.model is None


class Step(Record):
    """A proposal without its source, prompt and reply, and its attempt."""

    proposal: Proposal
    attempt: AttemptSummary | None = None


class Pulse(Record):
    """What a loop that runs in a client needs to hear."""

    stop_requested: bool
