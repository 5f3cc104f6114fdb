"""`data/REVISION.sql` is a database as that revision left it. A new revision adds its own."""

import contextlib
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import alembic.command
import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import PlanTrial, StudyProgress
from kernelloop.problems.spec import Problem
from kernelloop.service.app.direct import DirectGateway
from kernelloop.service.library.local import LocalGateway
from kernelloop.service.records.attempts import AttemptFilter, Details
from kernelloop.service.records.common import Caller
from kernelloop.service.store.db import schema
from kernelloop.service.store.db.database import Database
from kernelloop.service.store.db.upgrade import SCRIPTS, upgrade
from service_doubles import WRONG, ScriptedPool
from sqlalchemy import MetaData, create_engine, inspect, text

from kernelloop.errors import KernelloopError, Refused, Unavailable

REVISIONS = [script.revision for script in ScriptDirectory(str(SCRIPTS)).walk_revisions()]

NEXT_REVISION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", "{newest}"


def upgrade():
    with op.batch_alter_table("attempts") as table:
        table.alter_column("licence", type_=sa.String(300))
        table.add_column(sa.Column("added", sa.Text()))
    {ending}
"""


def scripts_with_next_revision(folder, ending="pass"):
    shutil.copytree(SCRIPTS, folder / "scripts")
    (folder / "scripts/versions/next.py").write_text(NEXT_REVISION.format(newest=REVISIONS[0], ending=ending))
    return folder / "scripts"


def added_column_and_label_count(database):
    with database.read() as connection:
        columns = [column["name"] for column in inspect(connection).get_columns("attempts")]
        return "added" in columns, connection.scalar(text("SELECT count(*) FROM labels"))


def test_the_revisions_make_the_schema_that_the_code_expects(database):
    assert REVISIONS[0] == schema.REVISION == database.revision()
    with database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_saved_database_is_upgraded_read_and_written(revision, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript((Path(__file__).with_name("data") / f"{revision}.sql").read_text())
    with LocalGateway(
        database_url=f"sqlite:///{tmp_path}/old.db", device_pool=ScriptedPool(lambda *_: WRONG)
    ) as gateway:
        (tagged,) = gateway.attempts(AttemptFilter(tag="shared-memory", label=["step=1"])).items
        best = gateway.get(tagged.id, source=True)
        assert (best.verdict.speedup["eager"].ratio, best.evidence) == (3, "verified") and "__shared__" in best.source
        assert gateway.leaderboard("relu")[0].id == best.id
        assert gateway.runs.entries(gateway.runs.page().items[0].id)[0].proposal.reply == "A reply."
        assert gateway.wait(gateway.attempts(AttemptFilter(state="queued")).items[0].id).status == "incorrect"
        assert gateway.judge("relu", "pass").status == "incorrect"


def test_an_upgrade_keeps_child_rows_and_backs_up_a_sqlite_file(gateway, database, tmp_path):
    gateway.submit("relu", "pass", details=Details(labels={"a": "b"}))
    upgrade(database, scripts_with_next_revision(tmp_path))
    assert database.revision() == "next" and added_column_and_label_count(database) == (True, 1)
    if database.is_sqlite:
        with contextlib.closing(Database(f"sqlite:///{database}.{schema.REVISION}.backup")) as backup:
            assert added_column_and_label_count(backup) == (False, 1)


def test_a_failed_upgrade_changes_nothing(database, tmp_path):
    with pytest.raises(ZeroDivisionError):
        upgrade(database, scripts_with_next_revision(tmp_path, "1 / 0"))
    assert database.revision() == schema.REVISION and added_column_and_label_count(database) == (False, 0)


def test_a_newer_database_is_refused_untouched(database, database_url, tmp_path):
    with database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    database.close()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(Unavailable, match="newer kernelloop"):
        Database(database_url)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before and database.revision() == "9999"


def test_processes_that_start_together_make_the_database_once(database_url):
    script = f"from kernelloop.service.store.db.database import Database; Database({database_url!r})"
    starting = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [process.wait() for process in starting] == [0, 0, 0]


def test_an_unusable_database_is_named_without_its_password(tmp_path):
    (tmp_path / "notes.db").write_text("This is no database. " * 100)
    with pytest.raises(Unavailable, match=r"notes\.db: file is not a database"):
        Database(f"sqlite:///{tmp_path}/notes.db")
    with pytest.raises(Refused, match="KERNELLOOP_DATABASE_URL") as refusal:
        Database("mysql://me:secret@127.0.0.1/x")
    assert "secret" not in str(refusal.value)


@contextlib.contextmanager
def saved_database(revision, url, tmp_path):
    """A transaction on a database that holds that revision's saved rows."""
    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as old:
        old.executescript(Path(__file__).with_name("data").joinpath(f"{revision}.sql").read_text())
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as new, create_engine(f"sqlite:///{tmp_path}/old.db").connect() as old:
        config = Config(attributes={"connection": new, "blob_root": tmp_path.joinpath})
        config.set_main_option("script_location", str(SCRIPTS))
        alembic.command.upgrade(config, revision)
        (tables := MetaData()).reflect(new, only=lambda name, _: name != "alembic_version")
        if url.startswith("postgresql"):
            new.execute(text("SET session_replication_role = replica"))  # Rows may come before those that they name.
        for table in tables.tables.values():
            if rows := old.execute(table.select()).mappings().all():
                new.execute(table.insert(), [dict(row) for row in rows])
        yield lambda table, **row: new.execute(tables.tables[table].insert(), row)
    engine.dispose()


@pytest.mark.parametrize("revision", ["0001", "0002"])
def test_a_released_database_keeps_its_leaderboard_and_its_weights_move_out(revision, database_url, tmp_path):
    weights = random.Random(0).randbytes(3_000_000)
    files = [{"problem.py": f"# {number}".encode(), "w/model.pt": weights, "empty.bin": b""} for number in range(2)]
    versions = [Problem(name="mine", files=each) for each in files]
    with saved_database(revision, database_url, tmp_path) as insert:
        for number, each in enumerate(versions, 1):
            insert("problem_contents", digest=each.digest, format=each.format, entry=each.entry, summary="")
            insert("problems", id=f"mine{number}", name="mine", version=number, digest=each.digest, created_at=1)
            for path, content in each.files.items():
                for part, start in reversed([*enumerate(range(0, len(content) or 1, 2**20))]):
                    insert("problem_files", digest=each.digest, path=path, part=part, content=content[start:][: 2**20])
        run = {"hardware": "", "hosted": False, "stop_requested": False, "seen_at": 1, "settings": "{}"}
        insert("runs", id="first", problem_id="mine1", submitter="ann", created_at=1, **run)
        insert("runs", id="second", problem_id="mine1", submitter="bob", created_at=2, **run)
        progress = '{"decisions": [{"target": "A", "class_name": "A", "reason": "", "run": "first"}]}'
        study = {"hosted": True, "stop_requested": False, "seen_at": 1, "settings": "{}", "progress": progress}
        if has_studies := revision != "0001":
            insert("studies", id="old", problem_id="mine1", submitter="ann", created_at=3, **study)
    with LocalGateway(database_url=database_url, device_pool=ScriptedPool(lambda *_: WRONG)) as gateway:
        assert gateway.leaderboard("relu")[0].ratio == 3
        assert [dict(gateway.problem(f"mine@{number}").files) for number in (1, 2)] == files
        assert [gateway.runs.get(name).study for name in ("first", "second")] == ["old" if has_studies else None, None]
        assert [(x.state, x.can_resume) for x in gateway.studies.page().items] == [("interrupted", True)] * has_studies
        database = gateway.service.database
        assert sorted(path.stat().st_size for path in database.blobs.root.iterdir()) == [0, len(weights)]
        assert not database.is_sqlite or Path(str(database)).stat().st_size < len(weights) / 2
        users = [DirectGateway(gateway.service, Caller(name=name, role="submit")) for name in ("ann", "bob")]
        allowed = [[user.may_use(user.problem_summary(f"mine@{number}")) for number in (1, 2)] for user in users]
        assert allowed == [[True, False], [False, False]]
        assert gateway.delete_problem("mine").freed_bytes == len(weights)


def test_a_studys_trials_move_into_rows(database_url, tmp_path):
    trials = [PlanTrial(plan=Plan(compile_mode=mode), is_out=False) for mode in ("max-autotune", "default")]
    with saved_database("0003", database_url, tmp_path) as insert:
        problem = Problem(name="mine", files={"problem.py": b""})
        insert("problem_contents", digest=problem.digest, format=problem.format, entry=problem.entry, summary="")
        insert("problems", id="mine", name="mine", version=1, digest=problem.digest, created_at=1)
        study = {"hosted": True, "stop_requested": False, "seen_at": 1, "created_at": 1, "settings": "{}"}
        progress = StudyProgress(trials=trials, plan="eager")
        insert("studies", id="old", problem_id="mine", submitter="ann", progress=progress.model_dump_json(), **study)
    with LocalGateway(database_url=database_url, device_pool=ScriptedPool(lambda *_: WRONG)) as gateway:
        assert gateway.studies.get("old").progress == progress


def test_an_old_sqlite_is_refused_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(KernelloopError, match=r"needs 3\.35 or later"):
        Database(f"sqlite:///{tmp_path}/new.db")
