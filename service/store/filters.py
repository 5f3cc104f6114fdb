"""Turns a filter into a page of attempt ids, at a cost that does not grow with the table.

Each condition has an index that ends in the id. One of them is walked, newest first, and the others are looked up.
"""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, exists, func, select, true

from ...sandbox.verdict import CANDIDATE_FAILURES
from ..records.attempts import AttemptFilter, Tally
from .db.schema import attempts, jobs, labels, problems, techniques

_COLUMNS = ("hardware", "run", "batch", "parent", "digest", "submitter")
_COPIES = {name: attempts.alias(f"by_{name}").c for name in (*_COLUMNS, "status", "problem", "version", "state", "age")}
_WAITING = jobs.alias("by_job").c
_SAMPLE = 200


class ContentsFilter(AttemptFilter):
    digests: list[str]
    """The problem has one of these, under whatever name."""


class _Condition(NamedTuple):
    id: ColumnElement[str]
    holds: ColumnElement[bool]

    def newest_first(self, cursor: str | None = None) -> Select[Any]:
        return select(self.id).where(self.holds, self.id < cursor if cursor else true()).order_by(self.id.desc())


def matching_ids(connection: Connection, where: AttemptFilter, cursor: str | None, limit: int) -> list[str]:
    conditions = _conditions(connection, where) or [_Condition(_COPIES["age"].id, true())]
    if len(conditions) == 1:
        return list(connection.scalars(conditions[0].newest_first(cursor).limit(limit)))
    firsts = [connection.scalar(each.newest_first(cursor).limit(1)) for each in conditions]
    if None in firsts:
        return []
    # No match is newer than this. Every index gets the bound, since PostgreSQL may merge them.
    newest = min(filter(None, firsts))
    bounded = [_Condition(each.id, each.holds & (each.id <= newest)) for each in conditions]
    # SQLite keeps no statistics. The index whose sample reaches furthest back is the sparsest.
    reach = [connection.scalar(each.newest_first().offset(_SAMPLE).limit(1)) or "" for each in bounded]
    walked = bounded.pop(reach.index(min(reach)))
    lookups = [exists().where(each.id == walked.id, each.holds) for each in bounded]
    return list(connection.scalars(walked.newest_first().where(*lookups).limit(limit)))


def tally(connection: Connection, where: AttemptFilter) -> Tally:
    """Unlike a page, this reads every match."""
    matching = [attempts.c.id.in_(select(each.id).where(each.holds)) for each in _conditions(connection, where)]
    return Tally(**connection.execute(select(*_counts()).where(*matching)).one()._asdict())


def tallies_by_problem(connection: Connection) -> dict[str, Tally]:
    """By the problem's digest."""
    counted = select(problems.c.digest, *_counts()).join_from(attempts, problems).group_by(problems.c.digest)
    return {row.digest: Tally.model_validate(row._asdict()) for row in connection.execute(counted)}


def _counts() -> list[ColumnElement[int]]:
    kinds = ("correct", "failed", "cancelled")
    named = [func.count(attempts.c.id).filter(_has_status(attempts.c, kind)).label(kind) for kind in kinds]
    return [*named, (func.count(attempts.c.id) - named[0] - named[1] - named[2]).label("other")]


def _has_status(columns: Any, status: str) -> ColumnElement[bool]:
    if status == "cancelled":
        return (columns.status == "infra_error") & (columns.code == "cancelled")
    if status == "failed":
        has_failed = (columns.status != "correct") | (columns.doubt == "failed_again")
        return columns.status.in_([*CANDIDATE_FAILURES, "correct"]) & has_failed
    if status == "correct":
        return (columns.status == status) & columns.doubt.is_distinct_from("failed_again")
    return columns.status == status


def _conditions(connection: Connection, where: AttemptFilter) -> list[_Condition]:
    given = {name: value for name in _COLUMNS if (value := getattr(where, name)) is not None}
    found = [_Condition(_COPIES[name].id, _COPIES[name][name] == value) for name, value in given.items()]
    if where.problem is not None:
        is_id = connection.scalar(select(problems.c.id).where(problems.c.id == where.problem))
        copy = _COPIES["problem"]
        found.append(_Condition(copy.id, (copy.problem_id if is_id else copy.problem) == where.problem))
    if digests := where.digests if isinstance(where, ContentsFilter) else [*filter(None, [where.problem_digest])]:
        copy, named = _COPIES["version"], select(problems.c.id).where(problems.c.digest.in_(digests))
        found.append(_Condition(copy.id, copy.problem_id.in_(connection.scalars(named).all())))
    if where.status is not None:
        found.append(_Condition(_COPIES["status"].id, _has_status(_COPIES["status"], where.status)))
    if where.tag is not None:
        found.append(_Condition(techniques.c.attempt, techniques.c.tag == where.tag))
    for key, _, value in (label.partition("=") for label in where.label):
        copy = labels.alias().c
        found.append(_Condition(copy.attempt, (copy.key == key) & (copy.value == value)))
    if where.state == "done":
        found.append(_Condition(_COPIES["state"].id, _COPIES["state"].finished_at.is_not(None)))
    elif where.state is not None:
        found.append(_Condition(_WAITING.id, (_WAITING.state == where.state) & (_WAITING.kind == "attempt")))
    return found
