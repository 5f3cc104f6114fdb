"""Storing what came of a job. The caller has removed the job in the same transaction, so it happens once."""

import math
import time
from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, insert, select, update

from kernelloop.errors import InfraError

from ...agent.ledger import Outcome
from ...sandbox.options import Options
from ...sandbox.verdict import ProblemReport, Verdict, verdict_for
from ..records.attempts import Attempt, Technique
from ..records.evidence import compare, evidence_level
from ..records.ids import derived_id
from . import attempts as reading
from . import audits, queue, studies
from .db.database import insert_new
from .db.schema import attempts, boards, jobs, problems, sources, techniques, verdicts

_CRASHES = ("exception", "crash", "early_exit", "illegal_memory_access")
_original = attempts.alias()
_REFUTES_KERNEL = (
    attempts.c.verifies.is_not(None),
    (attempts.c.status == "incorrect") | ((attempts.c.status == "runtime_error") & attempts.c.code.in_(_CRASHES)),
    exists().where(_original.c.id == attempts.c.verifies, _original.c.status == "correct"),
)
"""Any other failure, such as a timeout, may be due to one attempt's options or machine."""


def record_verdict(connection: Connection, attempt_id: str, verdict: Verdict, tags: list[Technique]) -> None:
    attempt = reading.get(connection, attempt_id)
    may_withdraw = verdict.status == "correct" or (attempt.verifies is not None and verdict.owner == "candidate")
    if may_withdraw:  # Two verdicts on one source that are stored together must each see the other.
        connection.execute(select(sources.c.digest).filter_by(digest=attempt.digest).with_for_update(key_share=True))
    connection.execute(insert(verdicts), {"attempt": attempt_id, "verdict": verdict.model_dump_json()})
    if tags:
        connection.execute(insert(techniques), [{"attempt": attempt_id, **dict(tag)} for tag in tags])
    values = _columns(verdict) | {"board": _board(connection, attempt, verdict), "finished_at": time.time()}
    connection.execute(update(attempts).where(attempts.c.id == attempt_id).values(values))
    if attempt.verifies is not None:
        _record_verification(connection, attempt.verifies, attempt_id, verdict)
    if may_withdraw and _of_same_kernel(connection, attempt, *_REFUTES_KERNEL):
        standing = attempts.c.status == "correct", attempts.c.doubt.is_distinct_from("failed_again")
        withdrawn = attempts.c.id.in_(_of_same_kernel(connection, attempt, *standing))
        connection.execute(update(attempts).where(withdrawn).values(doubt="failed_again", board=None))


def share_verdict(connection: Connection, job: queue.QueuedJob, verdict: Verdict, tags: list[Technique]) -> list[str]:
    """Gives it to the identical attempts that wait, and returns their ids. A fault of ours says nothing of them."""
    if job.fingerprint is None or verdict.status == "infra_error":
        return []
    waiting = [
        job_id
        for job_id, _ in queue.withdraw(connection, jobs.c.fingerprint == job.fingerprint, jobs.c.state == "queued")
    ]
    for attempt_id in waiting:
        record_verdict(connection, attempt_id, verdict, tags)
        # One measurement takes one place on a leaderboard.
        connection.execute(update(attempts).where(attempts.c.id == attempt_id).values(shares=job.id, board=None))
    return waiting


def record_failure(connection: Connection, job_id: str, kind: queue.JobKind, code: str, message: str) -> None:
    """End a job for a reason that says nothing of its candidate or problem."""
    error = InfraError(message, code)
    if kind == "audit":
        audits.record(connection, job_id, ProblemReport.of_failure(error))
    elif kind == "study":
        studies.end(connection, job_id, Outcome(ending="error", message=message))
    else:
        record_verdict(connection, job_id, verdict_for(error), [])


def fail_jobs(connection: Connection, code: str, message: str, *conditions: ColumnElement[bool]) -> list[str]:
    """End the matching jobs, queued or running. A worker that holds one loses its lease, and stops."""
    withdrawn = queue.withdraw(connection, *conditions)
    for job_id, kind in withdrawn:
        record_failure(connection, job_id, kind, code, message)
    return [job_id for job_id, _ in withdrawn]


def cancel(connection: Connection, *conditions: ColumnElement[bool]) -> list[str]:
    return fail_jobs(connection, "cancelled", "The attempt was cancelled before it had a verdict.", *conditions)


def _columns(verdict: Verdict) -> dict[str, Any]:
    """What lists show and filter by."""
    speedup = (verdict.speedup or {}).get("eager")
    numbers = {"time_us": verdict.time_us} | (dict(speedup) if speedup else {})
    on_device = (verdict.device_speedup or {}).get("eager")
    numbers |= {f"device_{name}": value for name, value in [("time_us", verdict.device_time_us), *(on_device or [])]}
    return {name: value for name, value in numbers.items() if value is not None and math.isfinite(value)} | {
        "status": verdict.status,
        "code": verdict.code,
        "hardware": verdict.environment and verdict.environment.hardware,
        "evidence": evidence_level(verdict),
        "checker_version": verdict.checker_version,
        "weak_problem": any(warning.code == "weak_problem" for warning in verdict.warnings),
    }


def _board(connection: Connection, attempt: Attempt, verdict: Verdict) -> str | None:
    """A replay is not ranked, since its inputs were known. Nor is a verification: its original is."""
    if "low" not in _columns(verdict) or verdict.environment is None:
        return None
    if attempt.options.seed is not None or attempt.verifies is not None:
        return None
    digest = connection.scalar(select(problems.c.digest).where(problems.c.id == attempt.problem_id))
    row = {"problem_digest": digest, "hardware": verdict.environment.hardware, "variant": attempt.variant}
    row["checker_version"] = verdict.checker_version
    board = derived_id(*row.values())
    connection.execute(insert_new(connection, boards), row | {"id": board})
    return board


def _of_same_kernel(connection: Connection, attempt: Attempt, *conditions: ColumnElement[bool]) -> list[str]:
    """The matching attempts with its source, class and variant, at any problem with the same contents."""
    contents = select(problems.c.digest).filter_by(id=attempt.problem_id).correlate(None).scalar_subquery()
    same = attempts.c.digest == attempt.digest, attempts.c.variant == attempt.variant, problems.c.digest == contents
    rows = connection.execute(select(attempts.c.id, attempts.c.options).join(problems).where(*same, *conditions))
    name = attempt.options.candidate_class
    return [row.id for row in rows if Options.model_validate_json(row.options).candidate_class == name]


def _record_verification(connection: Connection, original_id: str, attempt_id: str, verdict: Verdict) -> None:
    this_original = attempts.c.id == original_id
    # Two verifications that end together must each see the other.
    connection.execute(select(attempts.c.id).where(this_original).with_for_update(key_share=True))
    original = reading.get(connection, original_id)
    if original.verdict is None:
        return
    held, reason = compare(original.verdict, verdict)
    connection.execute(update(attempts).where(attempts.c.id == attempt_id).values(held=held, held_reason=reason))
    history = [each.held for each in reading.verifications(connection, original_id) if each.held is not None]
    evidence = evidence_level(original.verdict, history)
    connection.execute(update(attempts).where(this_original).values(evidence=evidence))
    if original.status != "correct":
        return
    values: dict[str, Any] = {"doubt": "slower_again" if history[-1:] == [False] else None}
    if original.doubt == "failed_again" or (held is False and verdict.status != "correct"):
        # A kernel that has been seen to fail leads nothing, however often it passes.
        values = {"doubt": "failed_again", "board": None}
    is_same = this_original | (attempts.c.verifies == original_id) | (attempts.c.shares == original_id)
    same_kernel = (attempts.c.digest == original.digest, attempts.c.status == "correct", is_same)
    connection.execute(update(attempts).where(*same_kernel).values(values))
