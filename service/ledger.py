"""The loop's ledger, on top of any gateway."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

from kernelloop.errors import Refused, Unavailable

from ..agent.ledger import Entry, Memory, Outcome, Progress, Proposal, Reservation
from ..agent.settings import RunSettings
from ..problems.spec import Problem
from ..sandbox.options import Options
from ..sandbox.verdict import ProblemReport
from .records.attempts import Attempt
from .records.common import DeviceState, Page
from .records.runs import Run

_PATIENCE_SECONDS = 120.0
_PASSING_FAULTS = ("queue_full", "database_unavailable", "unreachable", "no_worker")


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

    def reserve(self, run_id: str, reservation: Reservation) -> None: ...

    def submit(self, run_id: str, number: int, options: Options) -> str: ...

    def heartbeat(self, run_id: str) -> bool:
        """Show that the loop is alive, and learn whether it should stop."""
        ...

    def finish(self, run_id: str, outcome: Outcome) -> None: ...


def all_entries(book: RunBook, run_id: str) -> list[Entry]:
    found: list[Entry] = []
    while more := book.entries(run_id, found[-1].proposal.number if found else 0):
        found += more
    return found


class RunBackend(Protocol):
    """What a ledger needs of a gateway."""

    @property
    def runs(self) -> RunBook: ...

    def devices(self) -> list[DeviceState]: ...

    def describe(self, problem: str, options: Options | None, hardware: str | None) -> ProblemReport: ...

    def memory(self, problem: str, device_kind: str) -> Memory: ...

    def wait(self, attempt_id: str, timeout: float | None) -> Attempt: ...

    def cancel(self, attempt_id: str) -> Attempt: ...


class RunLedger:
    def __init__(self, gateway: RunBackend, run: Run, problem: Problem) -> None:
        self._gateway = cast(RunBackend, _Retrying(gateway))
        self._book = cast(RunBook, _Retrying(gateway.runs))
        # Not retried: a run that is being stopped must not wait for a server that is down.
        self._cancel = gateway.cancel
        self._run = run
        self.run_id = run.id
        self.settings = run.settings
        self.problem = problem

    def device_kinds(self) -> set[str]:
        return {device.kind for device in self._gateway.devices()}

    def describe(self, *, compiled: bool = False) -> ProblemReport:
        options = self.settings.options.model_copy(update={"show_compiled": compiled})
        return self._gateway.describe(self._run.problem_id, options, self._run.hardware)

    def memory(self, device_kind: str) -> Memory:
        return self._gateway.memory(self._run.problem_id, device_kind)

    def reserve(self, reservation: Reservation) -> None:
        self._book.reserve(self.run_id, reservation)

    def abandoned(self) -> list[Reservation]:
        return self._run.underway

    def entries(self) -> list[Entry]:
        return all_entries(self._book, self.run_id)

    def save(self, proposal: Proposal) -> None:
        self._book.save(self.run_id, proposal)

    def submit(self, proposal: Proposal, options: Options) -> str:
        return self._book.submit(self.run_id, proposal.number, options)

    def wait(self, attempt: str, timeout: float) -> Progress:
        found = self._gateway.wait(attempt, timeout)
        return Progress(found.stage, found.verdict)

    def cancel(self, attempt: str) -> None:
        self._cancel(attempt)

    def is_withdrawn(self, attempt: str) -> bool:
        return self._gateway.wait(attempt, 0).doubt == "failed_again"

    def stop_requested(self) -> bool:
        return self._book.heartbeat(self.run_id)

    def finish(self, outcome: Outcome) -> None:
        self._book.finish(self.run_id, outcome)


class _Retrying:
    """Repeats each call through a restart of the server or its database: a run may have hours and dollars in it."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._target, method))

    @staticmethod
    def _call(method: Callable[..., Any], *args: Any) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return method(*args)
            except (Refused, Unavailable) as error:
                if error.code not in _PASSING_FAULTS or time.monotonic() > deadline:
                    raise
            time.sleep(1)
