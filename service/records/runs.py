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
    settings: RunSettings
    outcome: Outcome | None = None
    proposals: int
    judged: int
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


class Step(Record):
    """A proposal without its source, prompt and reply, and its attempt."""

    proposal: Proposal
    attempt: AttemptSummary | None = None


class Pulse(Record):
    """What a loop that runs in a client needs to hear."""

    stop_requested: bool
