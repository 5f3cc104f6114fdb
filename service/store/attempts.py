"""Reading attempts."""

from typing import Any, get_args

from sqlalchemy import ColumnElement, Connection, Row, Select, bindparam, exists, select

from kernelloop.errors import NotFound

from ...sandbox.options import Options, Rank
from ...sandbox.verdict import Verdict
from ..records.attempts import Attempt, AttemptFilter, AttemptSummary, Batch, Technique, Verification, ranked
from ..records.common import Page
from .db.schema import attempts, boards, jobs, labels, sources, techniques, verdicts
from .filters import matching_ids

SUMMARIES = select(attempts, jobs.c.state, jobs.c.stage).outerjoin_from(attempts, jobs, jobs.c.id == attempts.c.id)

_MOST_TIED = 50
_id = bindparam("id")
_ONE = SUMMARIES.where(attempts.c.id == _id)
_VERDICT = select(verdicts.c.verdict).where(verdicts.c.attempt == _id)
_LABELS = select(labels.c.key, labels.c.value).where(labels.c.attempt == _id)
_TECHNIQUES = select(techniques).where(techniques.c.attempt == _id).order_by(techniques.c.line, techniques.c.tag)
_VERIFICATIONS = (
    select(attempts.c.id, attempts.c.held, attempts.c.held_reason).where(attempts.c.verifies == _id).order_by("id")
)
_SOURCE = select(sources.c.content).where(sources.c.digest == bindparam("digest"))


def summary(connection: Connection, attempt_id: str) -> AttemptSummary:
    return as_summary(_row(connection, attempt_id))


def get(connection: Connection, attempt_id: str, *, source: bool = False) -> Attempt:
    row, key = _row(connection, attempt_id), {"id": attempt_id}
    fields = _fields(row) | {"options": Options.model_validate_json(row.options)}
    fields["labels"] = {label.key: label.value for label in connection.execute(_LABELS, key)}
    if source:
        fields["source"] = connection.execute(_SOURCE, {"digest": row.digest}).scalar_one().decode()
    if row.status is not None:
        fields["verdict"] = Verdict.model_validate_json(connection.execute(_VERDICT, key).scalar_one())
        fields["techniques"] = [Technique(**each._asdict()) for each in connection.execute(_TECHNIQUES, key)]
        fields["verifications"] = verifications(connection, attempt_id)
    return Attempt.model_validate(fields)


def verifications(connection: Connection, attempt_id: str) -> list[Verification]:
    rows = connection.execute(_VERIFICATIONS, {"id": attempt_id})
    return [Verification(attempt=row.id, held=row.held, reason=row.held_reason) for row in rows]


def measured_again(connection: Connection, originals: list[AttemptSummary]) -> dict[str, AttemptSummary]:
    """The latest timed verification of each that has one, by the original's id."""
    timed = SUMMARIES.where(attempts.c.verifies.in_([each.id for each in originals]), attempts.c.ratio.is_not(None))
    return {row.verifies: as_summary(row) for row in connection.execute(timed.order_by(attempts.c.id))}


def page(connection: Connection, where: AttemptFilter, cursor: str | None, limit: int) -> Page[AttemptSummary]:
    ids = matching_ids(connection, where, cursor, limit + 1)
    rows = connection.execute(SUMMARIES.where(attempts.c.id.in_(ids[:limit])).order_by(attempts.c.id.desc()))
    return Page[AttemptSummary](items=[as_summary(row) for row in rows], next=ids[limit - 1] if ids[limit:] else None)


def batch(connection: Connection, batch_id: str) -> Batch:
    rows = connection.execute(SUMMARIES.where(attempts.c.batch == batch_id).order_by(attempts.c.id))
    items = [as_summary(row) for row in rows]
    if not items:
        raise NotFound(f"There is no batch {batch_id!r}.", "unknown_batch")
    done = sum(item.state == "done" for item in items)
    return Batch(id=batch_id, state="done" if done == len(items) else "running", done=done, attempts=items)


def unfinished_in_batch(connection: Connection, batch_id: str) -> str | None:
    """The id of the batch's last attempt that has no verdict."""
    unfinished = select(attempts.c.id).where(attempts.c.batch == batch_id, attempts.c.status.is_(None))
    return connection.scalar(unfinished.order_by(attempts.c.id.desc()).limit(1))


def leaderboard(connection: Connection, problem_digest: str, limit: int, rank: Rank = "call") -> list[AttemptSummary]:
    found = (
        select(boards.c.id)
        .where(boards.c.problem_digest == problem_digest, _is_newest_board())
        .order_by("hardware", "variant")
    )
    return [each for board in connection.scalars(found).all() for each in _best_of(connection, board, limit, rank)]


def leaders(connection: Connection, limit: int = 200) -> list[AttemptSummary]:
    """The best attempt for each problem, variant and hardware, newest first."""
    query = SUMMARIES.where(attempts.c.id.in_(_best_by_call(_is_newest_board()))).order_by(attempts.c.id.desc())
    return [
        _best_of(connection, row.board, 1, "call")[0] if row.device_low else as_summary(row)
        for row in connection.execute(query.limit(limit)).all()
    ]


def is_leader(connection: Connection, attempt_id: ColumnElement[str]) -> ColumnElement[bool]:
    """Of any board, by either rank."""
    on_gpus = connection.scalars(select(attempts.c.board).where(attempts.c.device_low.is_not(None)).distinct()).all()
    others = {
        x.id for board in filter(None, on_gpus) for rank in get_args(Rank) for x in _best_of(connection, board, 1, rank)
    }
    return attempt_id.in_(_best_by_call()) | attempt_id.in_(others)


def best_among(connection: Connection, which: ColumnElement[bool], limit: int, rank: Rank) -> list[AttemptSummary]:
    order = [attempts.c.device_low.desc().nulls_last()] * (rank == "device") + [attempts.c.low.desc()]
    rows = connection.execute(SUMMARIES.where(which).order_by(*order).limit(limit + _MOST_TIED))
    return ranked(map(as_summary, rows), rank)[:limit]


def _best_of(connection: Connection, board: str, limit: int, rank: Rank) -> list[AttemptSummary]:
    return best_among(connection, attempts.c.board == board, limit, rank)


def _best_by_call(*of_boards: ColumnElement[bool]) -> Select[Any]:
    ranked = attempts.alias()
    best = select(ranked.c.id).where(ranked.c.board == boards.c.id).order_by(ranked.c.low.desc()).limit(1)
    found = (
        select(best.correlate(boards).scalar_subquery().label("id")).select_from(boards).where(*of_boards).subquery()
    )
    return select(found.c.id).where(found.c.id.is_not(None))


def _is_newest_board() -> ColumnElement[bool]:
    """The results of an older checker are shown only until a newer one has ranked something in their place."""
    newer, member = boards.alias(), attempts.alias()
    same = [newer.c[name] == boards.c[name] for name in ("problem_digest", "hardware", "variant")]
    return ~exists().where(*same, newer.c.checker_version > boards.c.checker_version, member.c.board == newer.c.id)


def as_summary(row: Row[Any]) -> AttemptSummary:
    return AttemptSummary.model_validate(_fields(row))


def _row(connection: Connection, attempt_id: str) -> Row[Any]:
    row = connection.execute(_ONE, {"id": attempt_id}).first()
    if row is None:
        raise NotFound(f"There is no attempt {attempt_id!r}.", "unknown_attempt")
    return row


def _fields(row: Row[Any]) -> dict[str, Any]:
    return dict(zip(row._fields, row, strict=True)) | {"state": row.state or "done"}
