"""Removing old attempts."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, delete, exists, func, select

from ...optimizer.records import StudyProgress
from . import blobs
from .attempts import is_leader
from .db.database import Database
from .db.schema import attempts, idempotency_keys, runs, sources, studies

_CHUNK = 500
"""Small transactions let a running server go on writing."""


def count_prunable(connection: Connection, before: float) -> int:
    loose = connection.scalar(select(func.count()).where(*_loose_attempts(connection, before)))
    in_runs = connection.scalar(select(func.count()).where(attempts.c.run.in_(_old_runs(connection, before))))
    return (loose or 0) + (in_runs or 0)


def prune(database: Database, before: float) -> int:
    """Remove what ended before then, and return the number of attempts.

    The leader of each leaderboard stays, with its verifications. A run goes whole or stays whole, and one
    that a study needs, for its export or to go on, stays.
    """
    removed = 0
    blobs.collect(database)
    while True:
        with database.write() as connection:
            if found := connection.scalars(
                select(attempts.c.id).where(*_loose_attempts(connection, before)).limit(_CHUNK)
            ).all():
                removed += remove_attempts(connection, attempts.c.id.in_(found))
            elif run_id := connection.scalar(_old_runs(connection, before).limit(1)):
                removed += remove_attempts(connection, attempts.c.run == run_id)
                connection.execute(delete(idempotency_keys).where(idempotency_keys.c.target == run_id))
                connection.execute(delete(runs).where(runs.c.id == run_id))
            else:
                return removed


def _is_kept(connection: Connection) -> ColumnElement[bool]:
    return is_leader(connection, func.coalesce(attempts.c.verifies, attempts.c.id))


def _loose_attempts(connection: Connection, before: float) -> tuple[ColumnElement[bool], ...]:
    return attempts.c.run.is_(None), attempts.c.finished_at < before, ~_is_kept(connection)


def _old_runs(connection: Connection, before: float) -> Select[Any]:
    staying = select(attempts.c.run).where(
        attempts.c.run.is_not(None), _is_kept(connection) | attempts.c.status.is_(None)
    )
    is_needed = runs.c.id.in_(staying.correlate(None)) | runs.c.id.in_(_runs_of_studies(connection))
    return select(runs.c.id).where(runs.c.finished_at < before, ~is_needed)


def _runs_of_studies(connection: Connection) -> list[str]:
    """Those of kept kernels, and all of a study that may go on."""
    needed: list[str] = []
    for progress in map(StudyProgress.model_validate_json, connection.scalars(select(studies.c.progress))):
        needed += [decision.run for decision in progress.kept if decision.run]
        needed += [search.run for search in progress.searches.values()] if progress.has_work_left else []
    return needed


def remove_attempts(connection: Connection, which: ColumnElement[bool]) -> int:
    gone = connection.execute(
        delete(attempts).where(which).returning(attempts.c.id, attempts.c.digest, attempts.c.batch)
    )
    rows = gone.all()
    for start in range(0, len(rows), _CHUNK):
        ids, digests, batches = zip(*rows[start : start + _CHUNK], strict=True)
        is_used = exists().where(attempts.c.digest == sources.c.digest)
        connection.execute(delete(sources).where(sources.c.digest.in_(digests), ~is_used))
        target = idempotency_keys.c.target
        made_something_left = exists().where(attempts.c.batch == target)
        connection.execute(delete(idempotency_keys).where(target.in_({*ids, *batches} - {None}), ~made_something_left))
    return len(rows)
