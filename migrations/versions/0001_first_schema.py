"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def _index_where_set(table: str, columns: list[str], given: str | None = None) -> None:
    is_set = sa.text(f"{given or columns[0]} IS NOT NULL")
    op.create_index(f"ix_{table}_{columns[0]}", table, columns, sqlite_where=is_set, postgresql_where=is_set)


def upgrade() -> None:
    op.create_table(
        "boards",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_digest", ID, nullable=False),
        sa.Column("hardware", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_boards"),
    )
    op.create_index("ix_boards_problem_digest", "boards", ["problem_digest"])
    op.create_table(
        "idempotency_keys",
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("target", ID, nullable=False),
        sa.PrimaryKeyConstraint("submitter", "key", name="pk_idempotency_keys"),
    )
    op.create_index("ix_idempotency_keys_target", "idempotency_keys", ["target"])
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("hardware", sa.Text()),
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("not_before", sa.Double(), nullable=False),
        sa.Column("losses", sa.Integer(), nullable=False),
        sa.Column("retries", sa.Integer(), nullable=False),
        sa.Column("stage", sa.Text()),
        sa.Column("worker", sa.Text()),
        sa.Column("lease", sa.Text()),
        sa.Column("lease_until", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
    )
    op.create_index("ix_jobs_pool", "jobs", ["pool", "lane", "state", "rank", "turn", "id"])
    op.create_index("ix_jobs_state", "jobs", ["state", "id"])
    op.create_index("ix_jobs_submitter", "jobs", ["submitter", "lane", "rank", "turn"])
    op.create_table(
        "problem_contents",
        sa.Column("digest", ID, nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("entry", sa.Text(), nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_problem_contents"),
    )
    op.create_table(
        "sources",
        sa.Column("digest", ID, nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name="pk_sources"),
    )
    op.create_table(
        "tokens",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("name", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
    )
    op.create_table(
        "workers",
        sa.Column("id", ID, nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("devices", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
    op.create_table(
        "problem_files",
        sa.Column("digest", ID, nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("part", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["problem_contents.digest"], name="fk_problem_files_digest"),
        sa.PrimaryKeyConstraint("digest", "path", "part", name="pk_problem_files"),
    )
    op.create_table(
        "problems",
        sa.Column("id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer()),
        sa.Column("digest", ID, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["digest"], ["problem_contents.digest"], name="fk_problems_digest"),
        sa.PrimaryKeyConstraint("id", name="pk_problems"),
        sa.UniqueConstraint("name", "version", name="uq_problems_name"),
    )
    op.create_table(
        "audits",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("problem_digest", ID, nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("report", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name="fk_audits_problem_id"),
        sa.PrimaryKeyConstraint("id", name="pk_audits"),
    )
    op.create_index("ix_audits_problem_digest", "audits", ["problem_digest"])
    op.create_table(
        "runs",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("hardware", sa.Text(), nullable=False),
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("hosted", sa.Boolean(), nullable=False),
        sa.Column("stop_requested", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.Column("outcome", sa.Text()),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name="fk_runs_problem_id"),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
    )
    op.create_index("ix_runs_finished_at", "runs", ["finished_at"])
    op.create_table(
        "attempts",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.Column("digest", ID, nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("variant", sa.Text(), nullable=False),
        sa.Column("licence", sa.Text()),
        sa.Column("parent", ID),
        sa.Column("run", ID),
        sa.Column("batch", ID),
        sa.Column("verifies", ID),
        sa.Column("submitter", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.Column("status", sa.Text()),
        sa.Column("code", sa.Text()),
        sa.Column("hardware", sa.Text()),
        sa.Column("time_us", sa.Double()),
        sa.Column("ratio", sa.Double()),
        sa.Column("low", sa.Double()),
        sa.Column("high", sa.Double()),
        sa.Column("evidence", sa.Text()),
        sa.Column("board", ID),
        sa.Column("held", sa.Boolean()),
        sa.Column("held_reason", sa.Text()),
        sa.ForeignKeyConstraint(["board"], ["boards.id"], name="fk_attempts_board"),
        sa.ForeignKeyConstraint(["digest"], ["sources.digest"], name="fk_attempts_digest"),
        sa.ForeignKeyConstraint(["parent"], ["attempts.id"], name="fk_attempts_parent", ondelete="SET NULL"),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name="fk_attempts_problem_id"),
        sa.ForeignKeyConstraint(["run"], ["runs.id"], name="fk_attempts_run"),
        sa.ForeignKeyConstraint(["verifies"], ["attempts.id"], name="fk_attempts_verifies", ondelete="SET NULL"),
        sa.PrimaryKeyConstraint("id", name="pk_attempts"),
    )
    _index_where_set("attempts", ["batch", "id"])
    _index_where_set("attempts", ["board", "low"])
    _index_where_set("attempts", ["id"], given="finished_at")
    op.create_index("ix_attempts_digest", "attempts", ["digest", "id"])
    _index_where_set("attempts", ["hardware", "id"])
    _index_where_set("attempts", ["parent", "id"])
    op.create_index("ix_attempts_problem", "attempts", ["problem", "id"])
    op.create_index("ix_attempts_problem_id", "attempts", ["problem_id", "id"])
    _index_where_set("attempts", ["run", "id"])
    _index_where_set("attempts", ["status", "id"])
    op.create_index("ix_attempts_submitter", "attempts", ["submitter", "id"])
    _index_where_set("attempts", ["verifies", "id"])
    op.create_table(
        "labels",
        sa.Column("attempt", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.id"], name="fk_labels_attempt", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", "key", name="pk_labels"),
    )
    op.create_index("ix_labels_key", "labels", ["key", "value", "attempt"])
    op.create_table(
        "proposals",
        sa.Column("run", ID, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("attempt", ID),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("cost", sa.Double()),
        sa.Column("outline", sa.Text(), nullable=False),
        sa.Column("texts", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.id"], name="fk_proposals_attempt", ondelete="SET NULL"),
        sa.ForeignKeyConstraint(["run"], ["runs.id"], name="fk_proposals_run", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("run", "number", name="pk_proposals"),
    )
    _index_where_set("proposals", ["attempt"])
    op.create_table(
        "techniques",
        sa.Column("attempt", ID, nullable=False),
        sa.Column("tag", sa.Text(), nullable=False),
        sa.Column("value", sa.Text()),
        sa.Column("line", sa.Integer(), nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.id"], name="fk_techniques_attempt", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", "tag", name="pk_techniques"),
    )
    op.create_index("ix_techniques_tag", "techniques", ["tag", "attempt"])
    op.create_table(
        "verdicts",
        sa.Column("attempt", ID, nullable=False),
        sa.Column("verdict", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["attempt"], ["attempts.id"], name="fk_verdicts_attempt", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt", name="pk_verdicts"),
    )
