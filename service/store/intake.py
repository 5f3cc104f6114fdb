"""Storing new attempts: each with its source, labels and job, in one transaction."""

import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select

from kernelloop.errors import NotFound, Refused

from ...sandbox.options import Options
from ..records.attempts import AttemptSummary, Submission
from ..records.ids import derived_id, new_id
from ..records.placement import Place
from ..records.problems import ProblemSummary
from . import queue
from .db.database import insert_new
from .db.schema import attempts, idempotency_keys, labels, sources

_INSERT = insert(attempts)
_INSERT_LABELS = insert(labels)


@dataclass(frozen=True)
class NewAttempt:
    """A submission that has been accepted."""

    submission: Submission
    problem: ProblemSummary
    place: Place
    run: str | None = None
    batch: str | None = None
    verifies: str | None = None


class KeyUse(NamedTuple):
    """An idempotency key, the digest of the request that it came with, and the id of what that made."""

    submitter: str
    key: str
    request: str
    target: str


def add(connection: Connection, new: Sequence[NewAttempt], submitter: str, pool: str) -> list[AttemptSummary]:
    _check_parents(connection, {each.submission.parent for each in new if each.submission.parent})
    contents = [each.submission.source.encode() for each in new]
    digests = [hashlib.sha256(content).hexdigest() for content in contents]
    # In a fixed order, so that two batches which share sources cannot deadlock.
    unique = sorted(dict(zip(digests, contents, strict=True)).items())
    connection.execute(insert_new(connection, sources), [{"digest": key, "content": data} for key, data in unique])

    rows = [_row(each, digest, submitter) for each, digest in zip(new, digests, strict=True)]
    connection.execute(_INSERT, rows)
    stored = [(row["id"], each) for row, each in zip(rows, new, strict=True)]
    pairs = [(attempt, pair) for attempt, each in stored for pair in each.submission.labels.items()]
    if pairs:
        connection.execute(
            _INSERT_LABELS, [{"attempt": id_, "key": key, "value": value} for id_, (key, value) in pairs]
        )
    placed = [
        queue.NewJob(row["id"], each.place, each.submission.priority, _fingerprint(each, row["digest"], pool))
        for row, each in zip(rows, new, strict=True)
    ]
    queue.enqueue(connection, "attempt", placed, submitter, pool)
    return [AttemptSummary(state="queued", **row) for row in rows]


def variant(options: Options) -> str:
    """The settings that make it another problem than the one that was registered."""
    changed = options.problem_settings().model_dump(
        mode="json", exclude_defaults=True, exclude={"candidate_class", "weights"}
    )
    return json.dumps(changed, sort_keys=True) if changed else ""


def recall(connection: Connection, submitter: str, key: str, request: str | None = None) -> str | None:
    """The id of what an idempotency key made. With `request`, the key must have been used for that same one."""
    row = connection.execute(select(idempotency_keys).filter_by(submitter=submitter, key=key)).first()
    if row is not None and request not in (None, row.request):
        raise Refused(f"The idempotency key {key!r} was used for another request.", "key_reused", 409)
    return row.target if row else None


def remember(connection: Connection, uses: Sequence[KeyUse]) -> bool:
    """False if any of the keys is taken."""
    added = insert_new(connection, idempotency_keys).returning(idempotency_keys.c.key)
    return not uses or len(connection.scalars(added, [use._asdict() for use in sorted(uses)]).all()) == len(uses)


def _check_parents(connection: Connection, parents: set[str]) -> None:
    if parents and (
        unknown := parents - set(connection.scalars(select(attempts.c.id).where(attempts.c.id.in_(parents))))
    ):
        raise NotFound(f"There is no attempt {min(unknown)!r} to be the parent.", "unknown_parent")


def _fingerprint(new: NewAttempt, digest: str, pool: str) -> str | None:
    """None for what must be measured anew. A run finds its own repeats, and means it when it sends one again."""
    if new.submission.fresh or new.verifies or new.run:
        return None
    return derived_id(
        new.problem.digest, digest, new.submission.options.model_dump_json(), new.place.lane, new.place.hardware, pool
    )


def _row(new: NewAttempt, digest: str, submitter: str) -> dict[str, Any]:
    submission = new.submission
    return {
        "id": new_id(),
        "problem_id": new.problem.id,
        "problem": new.problem.name,
        "digest": digest,
        "options": submission.options.model_dump_json(exclude_unset=True),
        "variant": variant(submission.options),
        "licence": submission.licence,
        "parent": submission.parent,
        "run": new.run,
        "batch": new.batch,
        "verifies": new.verifies,
        "submitter": submitter,
        "created_at": time.time(),
    }
