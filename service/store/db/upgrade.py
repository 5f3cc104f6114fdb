"""Brings a database to the newest revision, wholly or not at all."""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, exc, text

from kernelloop.errors import Unavailable

from .... import migrations

SCRIPTS = Path(migrations.__file__).parent
_ADVISORY_LOCK = 0x6B65726E656C


class Upgradable(Protocol):
    """A database. As a string, a SQLite one is its file's path."""

    is_sqlite: bool

    def revision(self) -> str | None: ...

    def blob_root(self, folder_id: str) -> Path: ...

    def read(self) -> contextlib.AbstractContextManager[Connection]: ...

    def write(self) -> contextlib.AbstractContextManager[Connection]: ...


def upgrade(database: Upgradable, scripts: Path = SCRIPTS) -> None:
    config = Config()
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
    _refuse_newer(database, known)
    transaction = _sqlite_transaction if database.is_sqlite else _postgresql_transaction
    try:
        with transaction(database, known[0]) as connection:
            config.attributes.update(connection=connection, blob_root=database.blob_root)
            command.upgrade(config, "head")
    except OSError as error:
        raise Unavailable(f"Cannot upgrade {database}: {error}. It was left as it was.") from None


def _refuse_newer(database: Upgradable, known: list[str]) -> None:
    if (found := database.revision()) not in (None, *known):
        raise Unavailable(
            f"The database {database} is at revision {found}, from a newer kernelloop than this one ({known[0]}). "
            "It was left untouched. Upgrade kernelloop, or use another database.",
            "database_too_new",
        )


@contextlib.contextmanager
def _postgresql_transaction(database: Upgradable, _newest: str) -> Iterator[Connection]:
    with database.write() as connection:
        connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"))
        yield connection


@contextlib.contextmanager
def _sqlite_transaction(database: Upgradable, newest: str) -> Iterator[Connection]:
    with Path(f"{database}.lock").open("w") as lock, database.read() as connection:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (found := database.revision()) not in (None, newest):
            _back_up(Path(str(database)), Path(f"{database}.{found}.backup"))
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        # Altering a table copies and drops it, and with foreign keys on, the drop would delete its children.
        connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        try:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            if broken := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
                raise Unavailable(f"Upgrading {database} would break table {broken[0]}, so it was left as it was.")
            connection.commit()
            _shrink(connection)
        finally:
            connection.invalidate()  # No later user may get a connection without foreign keys.


def _shrink(connection: Connection) -> None:
    """SQLite keeps the room of what a revision has removed. Without room for a copy, the file stays as large."""
    free, pages = (connection.scalar(text(f"PRAGMA {name}_count")) for name in ("freelist", "page"))
    if free > pages / 4:
        with contextlib.suppress(exc.OperationalError):
            connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _back_up(file: Path, backup: Path) -> None:
    try:
        with contextlib.closing(sqlite3.connect(file)) as source, contextlib.closing(sqlite3.connect(backup)) as copy:
            source.backup(copy)
    except sqlite3.Error as error:
        backup.unlink(missing_ok=True)
        raise Unavailable(f"Cannot back up {file} before upgrading it: {error}. It was left untouched.") from None
