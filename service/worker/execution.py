"""Doing one leased job, and storing what came of it."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable

from sqlalchemy import Connection

from kernelloop.errors import FaultOwner, Unavailable

from ...optimizer.records import StudyProgress
from ...problems.spec import Problem
from ...sandbox.options import Stage
from ..records.techniques import find_techniques
from ..store import attempts, audits, problems, queue, results, studies
from ..store.db.database import Database
from ..store.queue import QueuedJob
from .device_pool import Assignment, DeviceLost, DevicePool
from .recovery import count_loss

log = logging.getLogger(__name__)

RETRY_DELAYS = (0.0, 0.0, 2.0)
"""Before each further try after a fault of ours."""
FULL_DISK_DELAYS = (1.0, 2.0, 4.0, 8.0)
_KEPT_PROBLEMS = 64

FinalWrite = Callable[[Connection], list[str] | None]
"""It may return the ids of other jobs that it ended."""
RunStudy = Callable[[QueuedJob, threading.Event], StudyProgress]
"""Takes a leased study to its end, unless the event is set. It stores all progress but the last."""


class Executor:
    def __init__(
        self, database: Database, device_pool: DevicePool, on_change: Callable[[str], None], run_study: RunStudy | None
    ) -> None:
        self._database = database
        self._device_pool = device_pool
        self._on_change = on_change
        self._run_study = run_study
        self._problem = functools.lru_cache(_KEPT_PROBLEMS)(self._load_problem)

    def run(self, job: QueuedJob, cancel: threading.Event, on_stage: Callable[[Stage], None]) -> None:
        """`cancel` is set when the lease is lost, the worker is stopping, or a more urgent job needs the device."""
        log.info("%s=%s started on %s", job.kind, job.id, job.place.hardware or job.place.lane)
        ending, sharers = self._work(job, cancel, on_stage), None
        while True:
            try:
                with self._database.write() as connection:
                    sharers = ending(connection)
                break
            except Unavailable as error:
                log.warning("%s=%s cannot be stored yet: %s", job.kind, job.id, error)
                if cancel.wait(1):
                    break
        for job_id in [job.id, *(sharers or [])]:
            self._on_change(job_id)

    def _work(self, job: QueuedJob, cancel: threading.Event, on_stage: Callable[[Stage], None]) -> FinalWrite:
        try:
            if job.kind == "study":
                return self._study(job, cancel)
            return self._audit(job) if job.kind == "audit" else self._judge(job, cancel, on_stage)
        except Unavailable:
            return lambda connection: queue.put_back(connection, job)
        except DeviceLost as error:
            why = str(error)
            return lambda connection: count_loss(connection, job, why)
        except Exception as error:
            log.exception("%s=%s failed in the worker", job.kind, job.id)
            message = f"The worker failed: {type(error).__name__}: {error}"
            return _retry(job) or _complete(
                job, lambda connection: results.record_failure(connection, job.id, job.kind, "worker_error", message)
            )

    def _judge(self, job: QueuedJob, cancel: threading.Event, on_stage: Callable[[Stage], None]) -> FinalWrite:
        with self._database.read() as connection:
            attempt = attempts.get(connection, job.id, source=True)
        source = attempt.source or ""
        assignment = Assignment(job.id, self._problem(attempt.problem_id), attempt.options, job.place)
        verdict = self._device_pool.evaluate(
            assignment, source, cancel, lambda stage: on_stage(stage) or self._show(job, stage)
        )
        if cancel.is_set() and verdict.status == "infra_error":
            return lambda connection: queue.put_back(connection, job)
        log.info("attempt=%s status=%s code=%s", job.id, verdict.status, verdict.code)
        if _is_worth_retrying(verdict.owner, verdict.code) and (retry := _retry(job, verdict.code)):
            return retry
        tags = find_techniques(source)

        def store(connection: Connection) -> list[str]:
            results.record_verdict(connection, job.id, verdict, tags)
            return results.share_verdict(connection, job, verdict, tags)

        return _complete(job, store)

    def _audit(self, job: QueuedJob) -> FinalWrite:
        with self._database.read() as connection:
            problem_id, options = audits.subject(connection, job.id)
        report = self._device_pool.describe(Assignment(job.id, self._problem(problem_id), options, job.place))
        code = report.error.code if report.error else None
        if _is_worth_retrying(report.error_owner, code) and (retry := _retry(job, code)):
            return retry
        return _complete(job, lambda connection: audits.record(connection, job.id, report))

    def _study(self, job: QueuedJob, cancel: threading.Event) -> FinalWrite:
        assert self._run_study
        progress = self._run_study(job, cancel)
        if cancel.is_set():
            return lambda connection: queue.put_back(connection, job)
        assert progress.outcome
        log.info("study=%s ending=%s", job.id, progress.outcome.ending)
        # A search that failed has had retries of its own.
        if progress.outcome.ending == "error" and not progress.cut_short and (retry := _retry(job)):
            log.warning("study=%s is tried again: %s", job.id, progress.outcome.message)
            return retry
        return _complete(job, lambda connection: studies.save(connection, job.id, progress))

    def _show(self, job: QueuedJob, stage: Stage) -> None:
        with contextlib.suppress(Unavailable), self._database.write() as connection:
            queue.set_stage(connection, job, stage)
        self._on_change(job.id)

    def _load_problem(self, problem_id: str) -> Problem:
        with self._database.read() as connection:
            return problems.load(connection, problems.find(connection, problem_id), self._database.blobs)


def _is_worth_retrying(owner: FaultOwner | None, code: str | None) -> bool:
    return owner == "infrastructure" and code not in ("toolchain", "bad_setting")


def _retry(job: QueuedJob, code: str | None = None) -> FinalWrite | None:
    delays = FULL_DISK_DELAYS if code == "disk_full" else RETRY_DELAYS
    if job.retries >= len(delays):
        return None
    return lambda connection: queue.put_back(connection, job, retry_in=delays[job.retries])


def _complete(job: QueuedJob, store: FinalWrite) -> FinalWrite:
    def ending(connection: Connection) -> list[str] | None:
        if queue.complete(connection, job):
            return store(connection)
        log.warning("%s=%s result refused: its lease was lost", job.kind, job.id)
        return None

    return ending
