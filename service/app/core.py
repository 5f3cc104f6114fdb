"""What all callers in one process share: the database, the link to a worker, and the rules for taking on work."""

import functools
import hashlib
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from pydantic import BaseModel
from sqlalchemy import Connection

from kernelloop.errors import InvalidCandidate, Refused

from ...agent.settings import RunSettings
from ...problems.source.candidates import settled_candidate
from ...problems.spec import Problem
from ...sandbox.options import resolve_options
from ..records.attempts import AttemptSummary, Submission
from ..records.common import Caller, DeviceState, Role
from ..records.placement import Place, find_place
from ..records.problems import ProblemSummary, refuse_data
from ..store import blobs, intake, problems, queue
from ..store.db.database import Database
from ..store.intake import KeyUse, NewAttempt
from .changes import Changes

MAX_QUEUE = 100_000
_MAX_OPTIONS_BYTES = 16_384


class WorkerLink(Protocol):
    """The worker that takes this process's jobs."""

    @property
    def pool(self) -> str: ...

    def devices(self) -> list[DeviceState]: ...

    def wake(self) -> None:
        """The queue has changed."""
        ...


class Service:
    def __init__(self, database: Database, worker: WorkerLink, changes: Changes, max_queue: int = MAX_QUEUE) -> None:
        self.database = database
        self.worker = worker
        self.changes = changes
        self._max_queue = max_queue
        self._counting = threading.Lock()
        self._queued, self._counted_at = 0, 0.0
        self.problem_text = functools.lru_cache(256)(self._load_problem_text)

    def accept(self, submission: Submission, found: dict[str, ProblemSummary] | None = None) -> NewAttempt:
        """Check a submission, and settle its problem, its options, its place and the text that will be judged.

        `found` spares the look-up of a problem that several submissions name.
        """
        options = submission.options
        if len(options.model_dump_json()) > _MAX_OPTIONS_BYTES:
            raise Refused(f"The options are larger than {_MAX_OPTIONS_BYTES} bytes.", "too_large", 413)
        devices = self.worker.devices()
        place = find_place(devices, options.device, submission.hardware)
        if options.device == "auto" and place.lane == "cpu" and any(device.kind == "cuda" for device in devices):
            options = options.model_copy(update={"device": "cpu"})
        found = {} if found is None else found
        if submission.problem not in found:
            found[submission.problem] = self._stored_problem(submission.problem)
        problem, source = found[submission.problem], _text_to_judge(submission.source)
        options = resolve_options(self.problem_text(problem.id), source, options)
        return NewAttempt(submission.model_copy(update={"source": source, "options": options}), problem, place)

    def enqueue(self, connection: Connection, new: Sequence[NewAttempt], caller: Caller) -> list[AttemptSummary]:
        """Part of the caller's transaction. Wake the worker once that is committed."""
        for problem in {each.problem.id: each.problem for each in new}.values():
            require_use(connection, caller, problem)
        self._make_room(connection, len(new))
        return intake.add(connection, new, caller.name, self.worker.pool)

    def enqueue_study(self, connection: Connection, study_id: str, place: Place, who: str) -> None:
        """Part of the caller's transaction."""
        self._make_room(connection, 1)
        queue.enqueue(connection, "study", [queue.NewJob(study_id, place, 0)], who, queue.STUDY_POOL)

    def once(self, caller: Caller, key: str | None, request: object, act: Callable[[Connection], str]) -> str:
        """Do `act` in a transaction and return the id that it makes, unless `key` has been used for this before."""
        digest = "" if key is None else request_digest(request)
        while True:
            with self.database.write() as connection:
                if key is not None and (known := intake.recall(connection, caller.name, key, digest)):
                    return known
                made = act(connection)
                if key is not None and not intake.remember(connection, [KeyUse(caller.name, key, digest, made)]):
                    connection.rollback()
                    continue
            self.worker.wake()
            return made

    def announce(self, job_ids: Sequence[str]) -> None:
        """These jobs were ended from here, and not by the worker."""
        self.worker.wake()
        for job_id in job_ids:
            self.changes.announce(job_id)

    def _load_problem_text(self, problem_id: str) -> Problem:
        with self.database.read() as connection:
            return problems.load(connection, problems.find(connection, problem_id))

    def _stored_problem(self, reference: str) -> ProblemSummary:
        with self.database.read() as connection:
            problem = problems.find(connection, reference)
        if problem.created_at is not None:
            return problem
        with self.database.write() as connection:
            return problems.find_stored(connection, problem.id)

    def _make_room(self, connection: Connection, count: int) -> None:
        """Counting takes time, so between counts the queue is taken to have only grown."""
        if count > self._max_queue:
            raise Refused(
                f"The queue holds at most {self._max_queue} attempts. Send smaller batches.", "too_large", 413
            )
        with self._counting:
            # A long queue that looks full is recounted less often, or refusals would hold up everything else.
            trusted_for = self._queued // 10_000 / 10 if self._queued + count > self._max_queue else 5.0
            if time.monotonic() - self._counted_at >= trusted_for:
                self._queued, self._counted_at = queue.size(connection).queued, time.monotonic()
            if self._queued + count > self._max_queue:
                raise Refused(f"The queue is full, with {self._queued} attempts waiting.", "queue_full", 429, 5)
            self._queued += count


def require(caller: Caller, role: Role, to: str, *, unless_by: str | None = None) -> None:
    """`unless_by` names the submitter, who needs no more than the right to submit."""
    if not caller.may("submit" if unless_by == caller.name else role):
        raise Refused(f"It takes a token with the role {role} to {to}.", "forbidden", 403)


def check_can_host(caller: Caller, settings: RunSettings) -> None:
    """For a search in the server, whose model's endpoint and key come from its environment."""
    from ...agent.run.loop import check_can_run

    if settings.model is not None:
        if settings.needs_base_url:
            message = "Its model is asked at a base URL, which is not stored. Resume it where it was started."
            raise Refused(message, "needs_base_url", 409)
        require(caller, "admin", "spend the server's model key")
    check_can_run(settings)


def may_use(connection: Connection, caller: Caller, problem: ProblemSummary) -> bool:
    return not problem.data_bytes or blobs.may_use_problem(connection, caller, problem.digest)


def require_use(connection: Connection, caller: Caller, problem: ProblemSummary) -> None:
    if not may_use(connection, caller, problem):
        refuse_data(problem.name)


def request_digest(request: object) -> str:
    """Equal for equal requests, whatever the order of their keys. A default that is added later changes nothing."""
    text = json.dumps(request, sort_keys=True, default=lambda model: BaseModel.model_dump(model, exclude_defaults=True))
    return hashlib.sha256(text.encode()).hexdigest()


def _text_to_judge(source: str) -> str:
    """An empty or binary candidate is stored as it came, and gets its verdict like any other."""
    try:
        return settled_candidate(source)
    except InvalidCandidate as error:
        if error.code == "too_large":
            raise Refused(str(error), error.code, 413) from None
    return source.encode(errors="replace").decode()
