"""Who may read a problem's data, and when a stored file may go.

A file stays while a problem refers to it, or while someone has a claim on it. An upload makes its claim before the
file appears, and a file is removed only under the lock that claims and references are made under.
"""

import time
from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, delete, exists, func, insert, select, update

from ..records.common import Caller
from .db.database import Database, insert_new
from .db.schema import blob_claims, problem_blobs, problem_owners, problems

EVERYONE = "*"
"""The owner of a problem that is shared. No token can have this name."""
CLAIM_SECONDS = 86_400
_NOBODY = ""
_ADVISORY_LOCK = 0x626C6F6273


def lock(connection: Connection) -> None:
    """Until the transaction ends. SQLite has only one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_ADVISORY_LOCK)))


def add_owner(connection: Connection, problem_id: str, owner: str) -> None:
    connection.execute(insert_new(connection, problem_owners), {"problem_id": problem_id, "owner": owner})


def may_use_problem(connection: Connection, caller: Caller, problem_digest: str) -> bool:
    """Whether the caller may read its data, or have code run on it."""
    return caller.may("admin") or _owns_a_problem(connection, caller, problems.c.digest == problem_digest)


def may_use_blob(connection: Connection, caller: Caller, digest: str) -> bool:
    """Knowing a digest is not enough: the caller must have sent the content, or have been given it."""
    claimed = exists().where(blob_claims.c.blob == digest, blob_claims.c.owner == caller.name)
    holding = problems.c.digest.in_(select(problem_blobs.c.digest).where(problem_blobs.c.blob == digest))
    return (
        caller.may("admin") or bool(connection.scalar(select(claimed))) or _owns_a_problem(connection, caller, holding)
    )


def claim(connection: Connection, digest: str, owner: str) -> None:
    """Keep the file for a day, for a problem that is still to be added."""
    lock(connection)
    connection.execute(delete(blob_claims).filter_by(blob=digest, owner=owner))
    connection.execute(insert(blob_claims), {"blob": digest, "owner": owner, "until": time.time() + CLAIM_SECONDS})


def end_claims(connection: Connection, digests: Collection[str], owner: str) -> None:
    """The problem that they were made for has been added."""
    connection.execute(
        update(blob_claims).where(blob_claims.c.blob.in_(digests)).filter_by(owner=owner).values(until=0)
    )


def release(connection: Connection, digests: Collection[str]) -> None:
    """Leave a claim that has run out, so that the next `collect` looks at each, even after a crash."""
    if digests:
        rows = [{"blob": digest, "owner": _NOBODY, "until": 0.0} for digest in digests]
        connection.execute(insert_new(connection, blob_claims), rows)


def collect(database: Database) -> int:
    """Remove the files whose last claim has run out and that no problem refers to. Returns the bytes freed."""
    freed, folder = 0, database.blobs
    with database.write() as connection:
        lock(connection)
        ended = delete(blob_claims).where(blob_claims.c.until < time.time()).returning(blob_claims.c.blob)
        for digest in set(connection.scalars(ended)):
            is_needed = exists().where(blob_claims.c.blob == digest) | exists().where(problem_blobs.c.blob == digest)
            freed += 0 if connection.scalar(select(is_needed)) else folder.remove(digest)
    folder.remove_abandoned()
    return freed


def _owns_a_problem(connection: Connection, caller: Caller, which: ColumnElement[bool]) -> bool:
    owned = select(problems.c.id).join(problem_owners).where(which, problem_owners.c.owner.in_([caller.name, EVERYONE]))
    return connection.scalar(owned.limit(1)) is not None
