"""Moves data files out of the database into the blob folder, gives each problem an owner, and each run its study."""

import hashlib
import json
import os
import secrets
from pathlib import Path, PurePosixPath
from typing import Any

import sqlalchemy as sa
from alembic import context, op

revision, down_revision = "0003", "0002"
_ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_MOST_SOURCE_BYTES = 16 * 2**20
_SOURCE_SUFFIXES = {".py", ".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp", ".inl", ".inc", ".ptx", ".md"}
_DESCRIPTIONS = {
    *("task.yml", "capture.json", "recording.json", "config_forward.json", "config_backward.json"),
    *("definition.json", "workload.jsonl", "cases.json"),
}


def upgrade() -> None:
    _create_tables()
    _run("INSERT INTO blob_folder VALUES (:id)", id=(folder_id := secrets.token_hex(6)))
    _move_files(context.config.attributes["blob_root"](folder_id))
    op.drop_table("problem_files")
    _give_owners()
    _link_runs_to_studies()


def _create_tables() -> None:
    def of_contents(table: str, *columns: sa.Column[Any]) -> None:
        contents = sa.ForeignKey("problem_contents.digest", name=f"fk_{table}_digest")
        keys = sa.Column("digest", _ID, contents, nullable=False), sa.Column("path", sa.Text(), nullable=False)
        op.create_table(table, *keys, *columns, sa.PrimaryKeyConstraint("digest", "path", name=f"pk_{table}"))

    op.add_column("problem_contents", sa.Column("data_bytes", sa.BigInteger(), nullable=False, server_default="0"))
    of_contents("problem_sources", sa.Column("content", sa.LargeBinary(), nullable=False))
    of_contents(
        "problem_blobs", sa.Column("blob", _ID, nullable=False), sa.Column("size", sa.BigInteger(), nullable=False)
    )
    op.create_index("ix_problem_blobs_blob", "problem_blobs", ["blob"])
    op.create_index("ix_problems_digest", "problems", ["digest"])
    problem = sa.ForeignKey("problems.id", name="fk_problem_owners_problem_id", ondelete="CASCADE")
    op.create_table(
        "problem_owners",
        sa.Column("problem_id", _ID, problem, nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("problem_id", "owner", name="pk_problem_owners"),
    )
    op.create_table(
        "blob_claims",
        sa.Column("blob", _ID, nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("until", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("blob", "owner", name="pk_blob_claims"),
    )
    op.create_table(
        "blob_folder", sa.Column("id", _ID, nullable=False), sa.PrimaryKeyConstraint("id", name="pk_blob_folder")
    )


def _run(statement: str, **values: Any) -> sa.CursorResult[Any]:
    return op.get_bind().execute(sa.text(statement), values)


def _move_files(root: Path) -> None:
    files = _run("""
        SELECT f.digest, f.path, c.entry, count(*) AS parts, sum(length(f.content)) AS size
        FROM problem_files f JOIN problem_contents c ON c.digest = f.digest GROUP BY f.digest, f.path, c.entry""")
    for file in files.all():
        key, where = {"digest": file.digest, "path": file.path}, "WHERE digest = :digest AND path = :path"
        is_known = file.path in (file.entry, *_DESCRIPTIONS) or PurePosixPath(file.path).suffix in _SOURCE_SUFFIXES
        if is_known and file.size <= _MOST_SOURCE_BYTES:
            _run(f"INSERT INTO problem_sources SELECT digest, path, content FROM problem_files {where}", **key)
            continue
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        total, partial = hashlib.sha256(), root / "partial-upgrade"
        with partial.open("wb") as copy:
            for part in range(file.parts):
                piece = _run(
                    f"SELECT content FROM problem_files {where} AND part = :part", part=part, **key
                ).scalar_one()
                total.update(piece)
                copy.write(piece)
            copy.flush()
            os.fsync(copy.fileno())
        partial.replace(root / total.hexdigest())
        _run(
            "INSERT INTO problem_blobs VALUES (:digest, :path, :blob, :size)",
            blob=total.hexdigest(),
            size=file.size,
            **key,
        )
    if root.exists():  # The names must be on the disk before the rows are gone.
        handle = os.open(root, os.O_RDONLY)
        os.fsync(handle)
        os.close(handle)
    _run("""
        UPDATE problem_contents AS c
        SET data_bytes = (SELECT coalesce(sum(size), 0) FROM problem_blobs b WHERE b.digest = c.digest)""")


def _give_owners() -> None:
    """Nothing says who added a problem, so it goes to its first user, or else to the server's owner."""
    uses = " UNION ALL ".join(
        f"SELECT problem_id, submitter, min(created_at) AS first FROM {table} GROUP BY problem_id, submitter"
        for table in ("attempts", "runs", "studies")
    )
    owners = {row.problem_id: row.submitter for row in _run(f"{uses} ORDER BY first DESC")}
    studies = _run("SELECT submitter, progress FROM studies ORDER BY created_at").all()
    for problem in _run("SELECT id, version FROM problems").all():
        recorded_by = (each.submitter for each in studies if problem.version is None and problem.id in each.progress)
        owner = next(recorded_by, None) or owners.get(problem.id, "owner")
        _run("INSERT INTO problem_owners VALUES (:id, :owner)", id=problem.id, owner=owner)


def _link_runs_to_studies() -> None:
    op.add_column("runs", sa.Column("study", _ID))
    is_set = sa.text("study IS NOT NULL")
    op.create_index("ix_runs_study", "runs", ["study"], sqlite_where=is_set, postgresql_where=is_set)
    for study in _run("SELECT id, progress FROM studies").all():
        for decision in json.loads(study.progress).get("decisions", []):
            if run := decision.get("run"):
                _run("UPDATE runs SET study = :study WHERE id = :run", study=study.id, run=run)
