"""Adds checker versions, device times, doubts, reservations and studies, and the options that 0001 left implied."""

import hashlib
import json
import re
from typing import Any

import sqlalchemy as sa
import yaml
from alembic import op

revision, down_revision = "0002", "0001"
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("boards", sa.Column("checker_version", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("attempts", sa.Column("checker_version", sa.Integer()))
    for name in ("time_us", "ratio", "low", "high"):
        op.add_column("attempts", sa.Column(f"device_{name}", sa.Double()))
    op.add_column("attempts", sa.Column("shares", _ID))
    op.add_column("attempts", sa.Column("doubt", sa.Text()))
    op.add_column("attempts", sa.Column("weak_problem", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("fingerprint", sa.Text()))
    op.create_index("ix_jobs_fingerprint", "jobs", ["fingerprint", "state"])
    op.create_table(
        "reservations",
        sa.Column("run", _ID, sa.ForeignKey("runs.id", name="fk_reservations_run", ondelete="CASCADE"), nullable=False),
        sa.Column("ticket", _ID, nullable=False),
        sa.Column("content", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run", "ticket", name="pk_reservations"),
    )
    op.create_table(
        "studies",
        sa.Column("id", _ID, nullable=False),
        sa.Column("problem_id", _ID, sa.ForeignKey("problems.id", name="fk_studies_problem_id"), nullable=False),
        sa.Column("submitter", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Boolean(), nullable=False) for name in ("hosted", "stop_requested")),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("created_at", "seen_at")),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("settings", "progress")),
        sa.PrimaryKeyConstraint("id", name="pk_studies"),
    )
    _run("UPDATE attempts SET checker_version = 1 WHERE status IS NOT NULL")
    for old in _run("SELECT * FROM boards").all():
        new = _board(old.problem_digest, old.hardware, old.variant)
        _run("UPDATE attempts SET board = :new WHERE board = :old", new=new, old=old.id)
        _run("DELETE FROM boards WHERE id = :old", old=old.id)
    _file_backward_kernels_apart()
    _give_runs_their_timeouts()
    _note_doubts()


def _run(statement: str, **values: Any) -> sa.CursorResult[Any]:
    return op.get_bind().execute(sa.text(statement), values)


def _board(digest: str, hardware: str, variant: str) -> str:
    board = hashlib.sha256("\0".join([digest, hardware, variant, "1"]).encode(errors="replace")).hexdigest()[:20]
    values = {"board": board, "digest": digest, "hardware": hardware, "variant": variant}
    _run("INSERT INTO boards VALUES (:board, :digest, :hardware, :variant, 1) ON CONFLICT DO NOTHING", **values)
    return board


def _file_backward_kernels_apart() -> None:
    """They shared the forward kernels' leaderboard."""
    found = _run("""
        SELECT a.*, p.digest AS problem_digest, v.verdict, s.content FROM attempts a
        JOIN problems p ON p.id = a.problem_id JOIN problem_contents c ON c.digest = p.digest
        JOIN problem_files f ON f.digest = p.digest AND f.path = 'func_backward.py' AND f.part = 0
        JOIN sources s ON s.digest = a.digest LEFT JOIN verdicts v ON v.attempt = a.id
        WHERE c.format = 'robust_kbench' AND c.entry <> f.path""")
    for row in found.all():
        if judged_with := json.loads(row.verdict or "{}").get("options"):
            is_backward = judged_with["backward"]
        else:
            bound = re.findall(rb'\.\s*def\s*\(\s*"(\w+)"', bytes(row.content))
            is_backward = b"backward" in bound and b"forward" not in bound
        if is_backward:
            variant = json.dumps(json.loads(row.variant or "{}") | {"backward": True}, sort_keys=True)
            _run(
                "UPDATE attempts SET options = :options, variant = :variant, board = :board WHERE id = :id",
                options=json.dumps(json.loads(row.options) | {"backward": True}),
                variant=variant,
                board=row.board and _board(row.problem_digest, row.hardware, variant),
                id=row.id,
            )


def _give_runs_their_timeouts() -> None:
    """A stored 180 stood for a GPU MODE task's own limit."""
    found = _run("""
        SELECT r.id, r.settings, f.content FROM runs r
        JOIN problems p ON p.id = r.problem_id JOIN problem_contents c ON c.digest = p.digest
        JOIN problem_files f ON f.digest = p.digest AND f.path = 'task.yml' WHERE c.format = 'gpumode'""")
    for row in found.all():
        settings = json.loads(row.settings)
        try:
            task = yaml.safe_load(bytes(row.content))
            allowed = sum(float(task.get(name, 180)) for name in ("test_timeout", "benchmark_timeout"))
        except (yaml.YAMLError, AttributeError, TypeError, ValueError):
            continue  # Such a task was never judged.
        if settings["options"]["timeout"] == 180 and allowed > 0:
            settings["options"]["timeout"] = min(allowed, 3600)
            _run("UPDATE runs SET settings = :settings WHERE id = :id", settings=json.dumps(settings), id=row.id)


def _note_doubts() -> None:
    for row in _run("SELECT * FROM verdicts WHERE verdict LIKE '%weak_problem%'").all():
        if any(each["code"] == "weak_problem" for each in json.loads(row.verdict).get("warnings", [])):
            _run("UPDATE attempts SET weak_problem = TRUE WHERE id = :id", id=row.attempt)
    found = _run("""
        SELECT a.id, v.status, v.held FROM attempts a JOIN attempts v ON v.verifies = a.id
        WHERE a.status = 'correct' AND v.held IS NOT NULL ORDER BY v.id""")
    failed = set()
    for row in found.all():
        failed |= {row.id} if row.status != "correct" else set()
        _run(
            "UPDATE attempts SET doubt = :doubt WHERE status = 'correct' AND (id = :id OR verifies = :id)",
            doubt="failed_again" if row.id in failed else None if row.held else "slower_again",
            id=row.id,
        )
