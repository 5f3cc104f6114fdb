"""The one way in which commands, MCP tools and scripts submit, wait and record: through a server, or in-process."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from kernelloop.errors import NotFound
from kernelloop.record import LINE

from ..problems.spec import Problem
from ..sandbox.options import Options, Rank, Stage
from ..sandbox.verdict import ProblemReport
from .records.attempts import Attempt, AttemptFilter, AttemptSummary, Batch, Details, Submission
from .records.common import Caller, DeviceState, Page
from .records.problems import Deleted, ProblemSummary

if TYPE_CHECKING:
    from ..agent.ledger import Ledger, Memory, Winner
    from ..agent.settings import RunSettings
    from ..optimizer.records import Study, StudyProgress, StudySettings
    from .ledger import RunBook

ProblemRef = Problem | str
"""A problem itself, or the id, name or `name@version` of a stored or built-in one."""
OnStage = Callable[[Stage], None]


class StudyBook(Protocol):
    """The records of studies of workloads."""

    def create(self, workload: str, settings: "StudySettings", *, hosted: bool = False) -> "Study": ...

    def get(self, study_id: str) -> "Study": ...

    def save(self, study_id: str, progress: "StudyProgress") -> "Study": ...

    def stop(self, study_id: str) -> "Study": ...


class Gateway(ABC):
    """Safe to share between threads. Calls raise `Refused` (a `ProblemError`) or `Unavailable`."""

    url: str | None = None
    """The server, where there is one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def judge(
        self,
        problem: ProblemRef,
        source: str,
        options: Options | None = None,
        details: Details | None = None,
        *,
        on_stage: OnStage | None = None,
    ) -> Attempt:
        """Submit and wait for the verdict. Ctrl-C cancels the attempt."""
        attempt = self.submit(problem, source, options, details)
        try:
            return self.wait(attempt.id, on_stage=on_stage)
        except KeyboardInterrupt:
            self.cancel(attempt.id)
            raise

    def submit(
        self,
        problem: ProblemRef,
        source: str,
        options: Options | None = None,
        details: Details | None = None,
        *,
        key: str | None = None,
    ) -> AttemptSummary:
        """Store an attempt and queue it. A second call with the same `key` returns the first one's attempt."""
        submission = Submission(
            problem=self.problem_id(problem), source=source, options=options or Options(), **dict(details or Details())
        )
        return self.enqueue(submission, key)

    def find_problem(self, name_or_path: str, candidate: str = "") -> Problem:
        """What a command's PROBLEM argument means: a file or folder here, else a stored or built-in problem.

        In a GPU MODE checkout, the `#!POPCORN leaderboard` line of the `candidate` chooses the task.
        """
        from ..problems.source.catalog import builtin_names, resolve_problem

        # `os.path` never raises, whatever the name. A folder that happens to share a built-in's name does not hide it.
        is_here = os.path.isfile if name_or_path in builtin_names() else os.path.exists
        if not is_here(name_or_path) and _could_be_a_name(name_or_path):
            with contextlib.suppress(NotFound):
                return self.problem(name_or_path)
        return resolve_problem(name_or_path, candidate)

    def problem_id(self, problem: ProblemRef) -> str:
        """What to put in a `Submission`. A problem that was given itself is stored, once, and takes over no name."""
        if not isinstance(problem, str):
            return self._store_problem(problem)
        if not _could_be_a_name(problem):
            raise NotFound(f"There is no problem {problem[:200]!r}.", "unknown_problem")
        return problem

    def start_run(self, problem: Problem, settings: "RunSettings") -> "Ledger":
        """Record a new run, whose loop the caller drives."""
        from .ledger import RunLedger

        return RunLedger(self, self.runs.create(self.problem_id(problem), settings), problem)

    def resume_run(self, run_id: str, settings: "RunSettings | None" = None) -> "Ledger":
        from .ledger import RunLedger

        run = self.runs.reopen(run_id, settings)
        return RunLedger(self, run, self.problem(run.problem_id))

    def latest_run(self, problem: Problem) -> str | None:
        return next((run.id for run in self.runs.page(limit=1, problem_digest=problem.digest, mine=True).items), None)

    @property
    @abstractmethod
    def runs(self) -> "RunBook": ...

    @property
    @abstractmethod
    def studies(self) -> StudyBook: ...

    @abstractmethod
    def wait(self, attempt_id: str, timeout: float | None = None, *, on_stage: OnStage | None = None) -> Attempt:
        """The attempt once it is done, or as it stands after `timeout` seconds."""

    @abstractmethod
    def get(self, attempt_id: str, *, source: bool = False) -> Attempt: ...

    @abstractmethod
    def cancel(self, attempt_id: str) -> Attempt:
        """End it as `infra_error`, code `cancelled`. One that is done keeps its verdict."""

    @abstractmethod
    def attempts(
        self, where: AttemptFilter | None = None, *, cursor: str | None = None, limit: int = 50
    ) -> Page[AttemptSummary]: ...

    @abstractmethod
    def leaderboard(self, problem: ProblemRef, *, limit: int = 10, rank: Rank = "call") -> list[AttemptSummary]:
        """The best correct attempts: up to `limit` for each hardware and variant, by the low end of the speed-up."""

    @abstractmethod
    def verify(self, attempt_id: str) -> AttemptSummary:
        """Queue a new attempt that measures this one again. Once it is done, see the old one's `verifications`."""

    @abstractmethod
    def submit_batch(self, submissions: Sequence[Submission], *, key: str | None = None) -> Batch:
        """Store all of up to 1,000 attempts, or none."""

    @abstractmethod
    def wait_batch(self, batch_id: str, timeout: float | None = None) -> Batch: ...

    @abstractmethod
    def cancel_batch(self, batch_id: str) -> Batch: ...

    @abstractmethod
    def add_problem(self, problem: Problem, *, share: bool = False) -> ProblemSummary:
        """Register it under its name. Other contents under a known name make a new version.

        Its data files are for the caller and for admins, unless `share` gives them to every token.
        """

    @abstractmethod
    def delete_problem(self, reference: str, *, dry_run: bool = False) -> Deleted:
        """Delete a problem or workload with its attempts, runs and studies. A name means all its versions."""

    @abstractmethod
    def delete_study(self, study_id: str, *, dry_run: bool = False) -> Deleted:
        """Delete a study, with the targets that only it has recorded and their runs."""

    @abstractmethod
    def problem(self, reference: str) -> Problem:
        """A stored or built-in problem. Its data files are fetched only when they are read."""

    @abstractmethod
    def problems(self) -> list[ProblemSummary]:
        """The built-in problems and the newest version of each registered one, by name."""

    @abstractmethod
    def describe(
        self, problem: ProblemRef, options: Options | None = None, hardware: str | None = None
    ) -> ProblemReport:
        """Its audit, shapes, draws and profile. Measured once for each problem, settings and hardware."""

    @abstractmethod
    def memory(self, problem: ProblemRef, device_kind: str) -> "Memory":
        """The winners of the most similar problems on a `cpu` or `cuda` device, and the failures met on the way."""

    @abstractmethod
    def winners_by_structure(self, structures: Sequence[str], device_kind: str) -> "list[Winner]":
        """The caller's best kernels for recorded modules that compute the same as one with these structures."""

    @abstractmethod
    def whoami(self) -> Caller: ...

    @abstractmethod
    def devices(self) -> list[DeviceState]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def enqueue(self, submission: Submission, key: str | None = None) -> AttemptSummary:
        """As `submit`, for a `Submission` that is already made."""

    @abstractmethod
    def _store_problem(self, problem: Problem) -> str: ...


def _could_be_a_name(text: str) -> bool:
    return len(text) <= 200 and bool(re.fullmatch(LINE, text)) and text == text.encode(errors="replace").decode()
