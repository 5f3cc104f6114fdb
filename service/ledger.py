"""The loop's ledger, on top of any gateway."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from kernelloop.errors import Refused, Unavailable

from ..agent.ledger import Entry, Outcome, Progress, Proposal
from ..agent.settings import RunSettings
from ..problems.spec import Problem
from ..sandbox.options import Options
from ..sandbox.verdict import ProblemReport
from .records.common import Page
from .records.runs import Run

if TYPE_CHECKING:
    from .gateway import Gateway

T = TypeVar("T")
_PATIENCE_SECONDS = 120.0


class RunBook(Protocol):
    """The records of runs. Every call but `create` may be repeated without harm."""

    def create(self, problem: str, settings: RunSettings, hardware: str | None = None) -> Run: ...

    def get(self, run_id: str) -> Run: ...

    def page(
        self,
        cursor: str | None = None,
        limit: int = 50,
        *,
        problem_digest: str | None = None,
        mine: bool = False,
        done: bool | None = None,
    ) -> Page[Run]: ...

    def stop(self, run_id: str) -> Run: ...

    def reopen(self, run_id: str, settings: RunSettings | None) -> Run: ...

    def entries(self, run_id: str, after: int = 0, limit: int = 100) -> list[Entry]: ...

    def save(self, run_id: str, proposal: Proposal) -> None: ...

    def submit(self, run_id: str, number: int, options: Options) -> str: ...

    def heartbeat(self, run_id: str) -> bool:
        """Show that the loop is alive, and learn whether it should stop."""
        ...

    def finish(self, run_id: str, outcome: Outcome) -> None: ...


class RunLedger:
    """Rides out a restart of the server or its database, since a run may have hours and dollars in it."""

    def __init__(self, gateway: "Gateway", run: Run, problem: Problem) -> None:
        self._gateway = gateway
        self._book = gateway.runs
        self._run = run
        self.run_id = run.id
        self.settings = run.settings
        self.problem = problem

    def device_kinds(self) -> set[str]:
        return {device.kind for device in _patiently(self._gateway.devices)}

    def describe(self) -> ProblemReport:
        run = self._run
        return _patiently(lambda: self._gateway.describe(run.problem_id, run.settings.options, run.hardware))

    def entries(self) -> list[Entry]:
        found: list[Entry] = []
        while more := _patiently(partial(self._book.entries, self.run_id, found[-1].proposal.number if found else 0)):
            found += more
        return found

    def save(self, proposal: Proposal) -> None:
        _patiently(lambda: self._book.save(self.run_id, proposal))

    def submit(self, proposal: Proposal, options: Options) -> str:
        return _patiently(lambda: self._book.submit(self.run_id, proposal.number, options))

    def wait(self, attempt: str, timeout: float) -> Progress:
        found = _patiently(lambda: self._gateway.wait(attempt, timeout))
        return Progress(found.stage, found.verdict)

    def cancel(self, attempt: str) -> None:
        self._gateway.cancel(attempt)

    def stop_requested(self) -> bool:
        return _patiently(lambda: self._book.heartbeat(self.run_id))

    def finish(self, outcome: Outcome) -> None:
        _patiently(lambda: self._book.finish(self.run_id, outcome))


def _patiently(call: Callable[[], T]) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return call()
        except (Refused, Unavailable) as error:
            passing = error.code in ("queue_full", "database_unavailable", "unreachable", "no_worker")
            if not passing or time.monotonic() > deadline:
                raise
        time.sleep(1)
