"""The gateway that goes straight to the database. REST routes, pages and in-process commands all act through it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from sqlalchemy import Connection, select

from kernelloop.errors import NotFound, Refused

from ...agent.ledger import Memory, Winner
from ...problems.blobs import FileSet
from ...problems.spec import Problem
from ...sandbox.options import Options, Rank
from ...sandbox.verdict import ProblemReport
from ..gateway import Gateway, OnStage, ProblemRef
from ..records.attempts import MAX_BATCH, Attempt, AttemptFilter, AttemptSummary, Batch, Submission
from ..records.common import Caller, DeviceState, Page, QueueState
from ..records.ids import new_id, problem_id
from ..records.placement import find_place
from ..records.problems import Audit, Deleted, ProblemSummary
from ..store import attempts, audits, blobs, deletion, problems, queue, results
from ..store.db import schema
from ..store.intake import NewAttempt
from .changes import POLL_SECONDS
from .core import Service, may_use, require, require_use
from .direct_blobs import DirectBlobs
from .direct_studies import DirectStudies
from .memory import recall, recall_by_structure

if TYPE_CHECKING:
    from .direct_runs import DirectRuns

T = TypeVar("T", AttemptSummary, Audit)


class DirectGateway(Gateway):
    """Acts for one caller, with that caller's rights. It is cheap to make, and owns nothing."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self.service = service
        self.caller = caller
        self._database = service.database

    @property
    def runs(self) -> "DirectRuns":
        from .direct_runs import DirectRuns

        return DirectRuns(self.service, self.caller)

    @property
    def studies(self) -> DirectStudies:
        return DirectStudies(self.service, self.caller)

    @property
    def blobs(self) -> DirectBlobs:
        return DirectBlobs(self._database, self.caller)

    def enqueue(self, submission: Submission, key: str | None = None, verifies: str | None = None) -> AttemptSummary:
        require(self.caller, "submit", "submit attempts")
        new = replace(self.service.accept(submission), verifies=verifies)
        made: list[AttemptSummary] = []

        def act(connection: Connection) -> str:
            made[:] = self.service.enqueue(connection, [new], self.caller)
            return made[0].id

        attempt_id = self.service.once(self.caller, key, [verifies] if verifies else submission, act)
        return made[0] if made and made[0].id == attempt_id else self.summary(attempt_id)

    def summary(self, attempt_id: str) -> AttemptSummary:
        with self._database.read() as connection:
            return attempts.summary(connection, attempt_id)

    def get(self, attempt_id: str, *, source: bool = False) -> Attempt:
        with self._database.read() as connection:
            return attempts.get(connection, attempt_id, source=source)

    def wait(self, attempt_id: str, timeout: float | None = None, *, on_stage: OnStage | None = None) -> Attempt:
        shown = None
        for attempt in self._watch(attempt_id, self.summary, timeout):
            if on_stage and attempt.stage not in (None, shown):
                on_stage(shown := attempt.stage)
        return self.get(attempt_id)

    def cancel(self, attempt_id: str) -> Attempt:
        require(self.caller, "admin", "cancel another token's attempt", unless_by=self.summary(attempt_id).submitter)
        with self._database.write() as connection:
            ended = results.cancel(connection, schema.jobs.c.id == attempt_id)
        self.service.announce(ended)
        return self.get(attempt_id)

    def attempts(
        self, where: AttemptFilter | None = None, *, cursor: str | None = None, limit: int = 50
    ) -> Page[AttemptSummary]:
        with self._database.read() as connection:
            return attempts.page(connection, where or AttemptFilter(), cursor, limit)

    def leaderboard(self, problem: ProblemRef, *, limit: int = 10, rank: Rank = "call") -> list[AttemptSummary]:
        digest = self.problem_summary(problem).digest if isinstance(problem, str) else problem.digest
        with self._database.read() as connection:
            return attempts.leaderboard(connection, digest, limit, rank)

    def verify(self, attempt_id: str, key: str | None = None) -> AttemptSummary:
        old = self.get(attempt_id, source=True)
        if old.verdict is None or old.status == "infra_error":
            raise Refused(f"Attempt {attempt_id} has no result to verify.", "nothing_to_verify", 409)
        with contextlib.suppress(NotFound):  # It may have been pruned.
            if measured := old.verifies or old.shares:
                return self.verify(measured, key)
        changes: dict[str, object] = {"seed": None}
        hardware = None
        if (environment := old.verdict.environment) and old.status != "built":
            changes["device"] = environment.device.partition(":")[0]
            # Elsewhere, only its correctness could be confirmed.
            hardware = environment.hardware
        options = old.options.model_copy(update=changes)
        again = Submission(
            problem=old.problem_id, source=old.source or "", options=options, hardware=hardware, licence=old.licence
        )
        return self.enqueue(again, key, verifies=attempt_id)

    def submit_batch(self, submissions: Sequence[Submission], *, key: str | None = None) -> Batch:
        require(self.caller, "submit", "submit attempts")
        if not 0 < len(submissions) <= MAX_BATCH:
            raise Refused(f"A batch holds 1 to {MAX_BATCH} attempts.", "bad_batch")
        batch_id, found = new_id(), dict[str, ProblemSummary]()
        new = [replace(self._accept_item(at, each, found), batch=batch_id) for at, each in enumerate(submissions)]

        def act(connection: Connection) -> str:
            self.service.enqueue(connection, new, self.caller)
            return batch_id

        return self.batch(self.service.once(self.caller, key, list(submissions), act))

    def batch(self, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return attempts.batch(connection, batch_id)

    def unfinished_in_batch(self, batch_id: str) -> str | None:
        with self._database.read() as connection:
            return attempts.unfinished_in_batch(connection, batch_id)

    def wait_batch(self, batch_id: str, timeout: float | None = None) -> Batch:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0 and (last := self.unfinished_in_batch(batch_id)):
            self.wait(last, left)
        return self.batch(batch_id)

    def cancel_batch(self, batch_id: str) -> Batch:
        submitter = self.batch(batch_id).attempts[0].submitter
        require(self.caller, "admin", "cancel another token's batch", unless_by=submitter)
        members = select(schema.attempts.c.id).where(schema.attempts.c.batch == batch_id)
        with self._database.write() as connection:
            ended = results.cancel(connection, schema.jobs.c.id.in_(members))
        self.service.announce(ended)
        return self.batch(batch_id)

    def add_problem(self, problem: Problem, *, register: bool = True, share: bool = False) -> ProblemSummary:
        require(self.caller, "submit", "add problems")
        problems.check_storable(problem)
        every_file = set(FileSet(problem.files).digests().values())  # A refused form keeps source files too.
        while True:
            digests = {self.blobs.keep(blob).digest for blob in problem.data.values()}
            with self._database.write() as connection:
                blobs.lock(connection)
                # Meanwhile, the caller may have added and deleted another problem with the same file.
                if any(self._database.blobs.size(digest) is None for digest in digests):
                    continue
                stored = (problems.register if register else problems.keep)(connection, problem)
                for owner in [self.caller.name, blobs.EVERYONE] if share else [self.caller.name]:
                    blobs.add_owner(connection, stored.id, owner)
                blobs.end_claims(connection, every_file, self.caller.name)
                return stored

    def delete_problem(self, reference: str, *, dry_run: bool = False) -> Deleted:
        return self._delete(lambda connection: deletion.of_problem(connection, reference, self.caller), dry_run)

    def delete_study(self, study_id: str, *, dry_run: bool = False) -> Deleted:
        self.studies.get(study_id)
        return self._delete(lambda connection: deletion.of_study(connection, study_id), dry_run)

    def may_use(self, problem: ProblemSummary) -> bool:
        with self._database.read() as connection:
            return may_use(connection, self.caller, problem)

    def problem_summary(self, reference: str) -> ProblemSummary:
        with self._database.read() as connection:
            return problems.find(connection, reference)

    def problem(self, reference: str) -> Problem:
        with self._database.read() as connection:
            found = problems.find(connection, reference)
            folder = self._database.blobs if may_use(connection, self.caller, found) else None
            return problems.load(connection, found, folder)

    def problems(self) -> list[ProblemSummary]:
        with self._database.read() as connection:
            return problems.named(connection)

    def request_audit(self, problem: ProblemRef, options: Options, hardware: str | None = None) -> Audit:
        require(self.caller, "submit", "run an audit")
        place = find_place(self.devices(), options.device, hardware, pin=True)
        reference, worker = self.problem_id(problem), self.service.worker
        with self._database.write() as connection:
            stored = problems.find_stored(connection, reference)
            require_use(connection, self.caller, stored)
            audit_id = audits.request(connection, stored, options, place, self.caller.name, worker.pool)
        worker.wake()
        return self.audit(audit_id)

    def audit(self, audit_id: str) -> Audit:
        with self._database.read() as connection:
            return audits.get(connection, audit_id)

    def describe(
        self, problem: ProblemRef, options: Options | None = None, hardware: str | None = None
    ) -> ProblemReport:
        while True:
            audit_id = self.request_audit(problem, options or Options(), hardware).id
            report = next(audit.report for audit in self._watch(audit_id, self.audit, None) if audit.report)
            # Another command may have asked first, and then exited.
            if report.error is None or report.error.code != "cancelled":
                return report

    def memory(self, problem: ProblemRef, device_kind: str) -> Memory:
        reference = self.problem_id(problem)
        with self._database.read() as connection:
            return recall(connection, problems.find(connection, reference), device_kind, self.caller.name)

    def winners_by_structure(self, structures: Sequence[str], device_kind: str) -> list[Winner]:
        with self._database.read() as connection:
            return recall_by_structure(connection, structures, device_kind, self.caller.name)

    def whoami(self) -> Caller:
        return self.caller

    def devices(self) -> list[DeviceState]:
        return self.service.worker.devices()

    def queue_state(self) -> QueueState:
        with self._database.read() as connection:
            return queue.size(connection)

    def close(self) -> None:
        pass

    def _store_problem(self, problem: Problem) -> str:
        with contextlib.suppress(NotFound):
            if self.may_use(known := self.problem_summary(problem_id(problem))):
                return known.id
        return self.add_problem(problem, register=False).id

    def _delete(self, choose: Callable[[Connection], deletion.Deletion], dry_run: bool) -> Deleted:
        require(self.caller, "submit", "delete anything")
        with self._database.write() as connection:
            blobs.lock(connection)
            deleted = deletion.check(connection, going := choose(connection), self.caller)
            if dry_run:
                return deleted
            deletion.carry_out(connection, going)
        return deleted.model_copy(update={"freed_bytes": blobs.collect(self._database)})

    def _accept_item(self, index: int, submission: Submission, found: dict[str, ProblemSummary]) -> NewAttempt:
        try:
            return self.service.accept(submission, found)
        except Refused as error:
            error.args = (f"attempts[{index}]: {error}",)
            raise

    def _watch(self, job_id: str, read: Callable[[str], T], timeout: float | None) -> Iterator[T]:
        """The job's state whenever it may have changed, until it is done or the time is up."""
        deadline, changed = time.monotonic() + (math.inf if timeout is None else timeout), threading.Event()
        with self.service.changes.listening(job_id, changed.set):
            while True:
                changed.clear()
                yield (current := read(job_id))
                if current.state == "done":
                    return
                self._attend(job_id)
                if (left := deadline - time.monotonic()) <= 0:
                    return
                changed.wait(min(left, POLL_SECONDS))

    def _attend(self, job_id: str) -> None:
        """Called while waiting on an unfinished job. A server's worker needs no prompting."""
