"""Audits: a problem's reference is run once for each setting and model of device, as a job like any other."""

import time

from sqlalchemy import Connection, select, update

from kernelloop.errors import NotFound

from ...sandbox.options import Options
from ...sandbox.verdict import CHECKER_VERSION, Notice, ProblemReport, Verdict
from ..records.ids import derived_id
from ..records.placement import Place
from ..records.problems import Audit, ProblemSummary
from . import queue
from .db.database import insert_new
from .db.schema import attempts, audits, jobs, problems, verdicts
from .intake import variant

_PRIORITY = 101
"""Above any attempt's: someone is waiting for it before they can begin."""


def request(
    connection: Connection, problem: ProblemSummary, options: Options, place: Place, who: str, pool: str
) -> str:
    """The audit's id. One that failed is run again, since a missing package may have been installed since."""
    audit_id = derived_id(
        problem.digest, variant(options), place.hardware, CHECKER_VERSION, *["compiled"] * options.show_compiled
    )
    row = {"id": audit_id, "problem_id": problem.id, "problem_digest": problem.digest, "created_at": time.time()}
    plain = Options(
        device=place.lane,
        timeout=options.timeout,
        show_compiled=options.show_compiled,
        **dict(options.problem_settings()),
    )
    row["options"] = plain.model_dump_json(exclude_defaults=True)
    if connection.scalar(insert_new(connection, audits).returning(audits.c.id), row) is None:
        stored = connection.scalar(select(audits.c.report).filter_by(id=audit_id).with_for_update())
        if stored is None or ProblemReport.model_validate_json(stored).error is None:
            return audit_id
        connection.execute(update(audits).filter_by(id=audit_id).values(report=None, options=row["options"]))
    queue.enqueue(connection, "audit", [queue.NewJob(audit_id, place, _PRIORITY)], who, pool)
    return audit_id


def record(connection: Connection, audit_id: str, report: ProblemReport) -> None:
    connection.execute(update(audits).filter_by(id=audit_id).values(report=report.model_dump_json()))


def get(connection: Connection, audit_id: str) -> Audit:
    query = select(audits.c.report, jobs.c.state).outerjoin_from(audits, jobs, jobs.c.id == audits.c.id)
    row = connection.execute(query.where(audits.c.id == audit_id)).first()
    if row is None:
        raise NotFound(f"There is no audit {audit_id!r}.", "unknown_audit")
    report = ProblemReport.model_validate_json(row.report) if row.report else None
    return Audit(id=audit_id, state=row.state or "done", report=report)


def of_problem(connection: Connection, problem_digest: str) -> list[Audit]:
    """Newest first."""
    found = select(audits.c.id).filter_by(problem_digest=problem_digest).order_by(audits.c.created_at.desc())
    return [get(connection, audit_id) for audit_id in connection.scalars(found.limit(20)).all()]


def weakness(connection: Connection, problem_digest: str) -> Notice | None:
    """Why a wrong kernel could pass this problem as it is declared. A judge audits it too, before any attempt."""
    audited = select(audits.c.report, audits.c.options).filter_by(problem_digest=problem_digest)
    warnings = [
        warning
        for row in connection.execute(audited.where(audits.c.report.is_not(None)))
        if not variant(Options.model_validate_json(row.options))
        for warning in ProblemReport.model_validate_json(row.report).warnings
    ]
    judged = select(verdicts.c.verdict).join_from(verdicts, attempts).join(problems)
    judged = judged.where(problems.c.digest == problem_digest, attempts.c.weak_problem, attempts.c.variant == "")
    if verdict := connection.scalar(judged.limit(1)):
        warnings += Verdict.model_validate_json(verdict).warnings
    return next((warning for warning in warnings if warning.code == "weak_problem"), None)


def subject(connection: Connection, audit_id: str) -> tuple[str, Options]:
    """The id of the problem, and the options to run it with."""
    row = connection.execute(select(audits.c.problem_id, audits.c.options).filter_by(id=audit_id)).one()
    return row.problem_id, Options.model_validate_json(row.options)
