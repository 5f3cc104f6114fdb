"""The tables. A change here needs a revision in `migrations/versions`; a test compares the two.

Times are seconds since the epoch. Free text is stored as JSON or as bytes, since PostgreSQL's text takes no NUL.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

REVISION = "0004"
"""The newest revision. Knowing it saves importing Alembic when there is nothing to do."""

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)
Id = Text().with_variant(Text(collation="C"), "postgresql")


def _index_where_set(*columns: str, given: str | None = None) -> Index:
    """Leaves out rows that have no value, which keeps a submission's writes few."""
    is_set = text(f"{given or columns[0]} IS NOT NULL")
    return Index(None, *columns, sqlite_where=is_set, postgresql_where=is_set)


def _attempt_key() -> Column[str]:
    return Column("attempt", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True)


problem_contents = Table(
    "problem_contents",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("format", Text, nullable=False),
    Column("entry", Text, nullable=False),
    Column("summary", Text, nullable=False),
    Column("data_bytes", BigInteger, nullable=False, server_default="0"),
)

problem_sources = Table(
    "problem_sources",
    metadata,
    Column("digest", Id, ForeignKey("problem_contents.digest"), primary_key=True),
    Column("path", Text, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# The other files. `blob` is the SHA-256 that names each in the blob folder.
problem_blobs = Table(
    "problem_blobs",
    metadata,
    Column("digest", Id, ForeignKey("problem_contents.digest"), primary_key=True),
    Column("path", Text, primary_key=True),
    Column("blob", Id, nullable=False),
    Column("size", BigInteger, nullable=False),
    Index(None, "blob"),
)

# Files that have been uploaded for a problem that is still to come.
blob_claims = Table(
    "blob_claims",
    metadata,
    Column("blob", Id, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("until", Double, nullable=False),
)

# One row. It names a PostgreSQL database's folder, so that two databases never free each other's files.
blob_folder = Table("blob_folder", metadata, Column("id", Id, primary_key=True))

problems = Table(
    "problems",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("version", Integer),
    Column("digest", Id, ForeignKey("problem_contents.digest"), nullable=False),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("name", "version"),
    Index(None, "digest"),
)

# Each token that has sent the problem's files.
problem_owners = Table(
    "problem_owners",
    metadata,
    Column("problem_id", Id, ForeignKey("problems.id", ondelete="CASCADE"), primary_key=True),
    Column("owner", Text, primary_key=True),
)

audits = Table(
    "audits",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("problem_digest", Id, nullable=False),
    Column("options", Text, nullable=False),
    Column("report", Text),
    Column("created_at", Double, nullable=False),
    Index(None, "problem_digest"),
)

sources = Table(
    "sources",
    metadata,
    Column("digest", Id, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("hardware", Text, nullable=False),
    Column("submitter", Text, nullable=False),
    Column("hosted", Boolean, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("outcome", Text),
    Column("settings", Text, nullable=False),
    Column("study", Id),
    Index(None, "finished_at"),
    _index_where_set("study"),
)

# Attempts that may be ranked together: one problem, with the same settings, on one model of device, by one checker.
boards = Table(
    "boards",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_digest", Id, nullable=False),
    Column("hardware", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("checker_version", Integer, nullable=False, server_default="1"),
    Index(None, "problem_digest"),
)

attempts = Table(
    "attempts",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("problem", Text, nullable=False),
    Column("digest", Id, ForeignKey("sources.digest"), nullable=False),
    Column("options", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("licence", Text),
    Column("parent", Id, ForeignKey("attempts.id", ondelete="SET NULL")),
    Column("run", Id, ForeignKey("runs.id")),
    Column("batch", Id),
    Column("verifies", Id, ForeignKey("attempts.id", ondelete="SET NULL")),
    Column("submitter", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    # The rest is set together with the verdict.
    Column("finished_at", Double),
    Column("status", Text),
    Column("code", Text),
    Column("hardware", Text),
    Column("time_us", Double),
    Column("ratio", Double),
    Column("low", Double),
    Column("high", Double),
    Column("evidence", Text),
    Column("board", Id, ForeignKey("boards.id")),
    Column("held", Boolean),
    Column("held_reason", Text),
    Column("checker_version", Integer),
    *(Column(f"device_{name}", Double) for name in ("time_us", "ratio", "low", "high")),
    Column("shares", Id),
    Column("doubt", Text),
    Column("weak_problem", Boolean, nullable=False, server_default=false()),
    *(Index(None, column, "id") for column in ("problem_id", "problem", "digest", "submitter")),
    *(_index_where_set(column, "id") for column in ("parent", "run", "batch", "verifies", "status", "hardware")),
    _index_where_set("board", "low"),
    _index_where_set("id", given="finished_at"),
)

verdicts = Table("verdicts", metadata, _attempt_key(), Column("verdict", Text, nullable=False))

labels = Table(
    "labels",
    metadata,
    _attempt_key(),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index(None, "key", "value", "attempt"),
)

techniques = Table(
    "techniques",
    metadata,
    _attempt_key(),
    Column("tag", Text, primary_key=True),
    Column("value", Text),
    Column("line", Integer, nullable=False),
    Column("text", Text, nullable=False),
    Index(None, "tag", "attempt"),
)

proposals = Table(
    "proposals",
    metadata,
    Column("run", Id, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("attempt", Id, ForeignKey("attempts.id", ondelete="SET NULL")),
    Column("tokens", BigInteger, nullable=False),
    Column("cost", Double),
    Column("outline", Text, nullable=False),
    Column("texts", Text, nullable=False),
    _index_where_set("attempt"),
)

# Requests to a model that are underway. The transaction that stores the reply deletes its row.
reservations = Table(
    "reservations",
    metadata,
    Column("run", Id, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("ticket", Id, primary_key=True),
    Column("content", Text, nullable=False),
)

studies = Table(
    "studies",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("submitter", Text, nullable=False),
    Column("hosted", Boolean, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("settings", Text, nullable=False),
    Column("progress", Text, nullable=False),
)

# The plans that a study has tried to their end. Its `progress` is stored without them.
plan_trials = Table(
    "plan_trials",
    metadata,
    Column("study", Id, ForeignKey("studies.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("trial", Text, nullable=False),
)

# Unfinished work only: the transaction that stores a result deletes its job.
jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("lane", Text, nullable=False),
    Column("hardware", Text),
    Column("submitter", Text, nullable=False),
    Column("rank", Integer, nullable=False),
    Column("turn", BigInteger, nullable=False),
    Column("not_before", Double, nullable=False),
    Column("losses", Integer, nullable=False),
    Column("retries", Integer, nullable=False),
    Column("stage", Text),
    Column("worker", Text),
    Column("lease", Text),
    Column("lease_until", Double),
    Column("fingerprint", Text),
    Index(None, "fingerprint", "state"),
    Index(None, "pool", "lane", "state", "rank", "turn", "id"),
    Index(None, "submitter", "lane", "rank", "turn"),
    Index(None, "state", "id"),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Id, primary_key=True),
    Column("pool", Text, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("devices", Text, nullable=False),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    Column("submitter", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("request", Text, nullable=False),
    Column("target", Id, nullable=False),
    Index(None, "target"),
)

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("digest", Text, nullable=False, unique=True),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)
