"""Connections and transactions, alike on SQLite and PostgreSQL."""

import contextlib
import functools
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, Insert, Table, create_engine, event, exc, inspect, make_url, text

from kernelloop import settings
from kernelloop.errors import Refused, Unavailable, unwritable_home

from .blob_folder import BlobFolder
from .schema import REVISION


class Database:
    """Open, and at the newest revision. Whatever goes wrong with it is raised as `Unavailable`."""

    def __init__(self, url: str | None = None) -> None:
        self.url = _parse(url or settings.database_url())
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite_engine(self.url) if self.is_sqlite else _postgresql_engine(self.url)
        # SQLite's own wait for its one writer sleeps and polls. Threads that queue here instead lose no time.
        self._writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        try:
            if self.revision() != REVISION:
                from .upgrade import upgrade

                upgrade(self)
            with self.read() as connection:
                self.blobs = BlobFolder(self.blob_root(connection.scalar(text("SELECT id FROM blob_folder"))))
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return str(self.url.database) if self.is_sqlite else self.url.set(query={}).render_as_string()

    @contextlib.contextmanager
    def read(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except (exc.DatabaseError, exc.InterfaceError, exc.TimeoutError) as error:
            raise self._explain(error) from error

    @contextlib.contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction, on disk by the time the block ends."""
        with self._writer, self.read() as connection:
            if self.is_sqlite:
                # A transaction that starts by reading would fail at once if another process wrote meanwhile.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def revision(self) -> str | None:
        with self.read() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return None
            return connection.scalar(text("SELECT version_num FROM alembic_version"))

    def blob_root(self, folder_id: str) -> Path:
        """The folder of the data files that the database refers to."""
        return Path(f"{self}.blobs").absolute() if self.is_sqlite else settings.home_folder() / "blobs" / folder_id

    def close(self) -> None:
        self.engine.dispose()

    def _explain(self, error: exc.SQLAlchemyError) -> Unavailable:
        cause = getattr(error, "orig", None) or error
        if getattr(cause, "sqlite_errorname", "") == "SQLITE_FULL" or getattr(cause, "sqlstate", "") == "53100":
            advice = "Free some space, or remove old attempts with `kernelloop attempts prune`."
            return Unavailable(f"The database's disk is full, and nothing was stored. {advice}", "disk_full")
        detail = " ".join(str(cause).split())[:300]
        if getattr(cause, "sqlite_errorname", "").startswith("SQLITE_IOERR"):
            detail += ". Is its disk full, or a quota used up?"
        return Unavailable(f"Cannot use the database {self}: {detail}", "database_unavailable")


def insert_new(connection: Connection, table: Table) -> Insert:
    """An insert that passes over rows which are there already."""
    return _insert_new(connection.dialect.name, table)


def database_status() -> str:
    """Which database is in use. Raises `Unavailable` if it cannot be written to."""
    with contextlib.closing(Database()) as database, database.write():
        return f"{database}, at revision {REVISION}"


@functools.cache
def _insert_new(dialect: str, table: Table) -> Insert:
    if dialect == "sqlite":
        from sqlalchemy.dialects.sqlite import insert
    else:
        from sqlalchemy.dialects.postgresql import insert
    return insert(table).on_conflict_do_nothing()


def _parse(given: str | None) -> URL:
    if not given:
        try:
            return URL.create("sqlite", database=str(settings.home_folder() / "kernelloop.db"))
        except OSError as error:
            raise unwritable_home(error) from None
    with contextlib.suppress(exc.ArgumentError, ValueError):
        url = make_url(given)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return url.set(drivername="sqlite")
    raise Refused("KERNELLOOP_DATABASE_URL must be postgresql://USER@HOST/NAME or sqlite:///FILE.", "bad_database_url")


def _sqlite_engine(url: URL) -> Engine:
    if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING.
        raise Unavailable(
            f"This Python has SQLite {sqlite3.sqlite_version}, and the store needs 3.35 or later. "
            "Use a Python from conda-forge, or set KERNELLOOP_DATABASE_URL to a PostgreSQL database.",
            "old_sqlite",
        )
    engine = create_engine(url, pool_size=16, max_overflow=-1, connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None  # `write` begins transactions itself, so that they cover DDL too.
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = FULL")

    return engine


def _postgresql_engine(url: URL) -> Engine:
    # Without these, a database host that vanishes would hold a connection for a quarter of an hour.
    patience = {"connect_timeout": 10, "keepalives_idle": 15, "keepalives_interval": 5, "tcp_user_timeout": 30_000}
    # A plan prepared while a table was small would stay in use after it has grown.
    arguments = {"prepare_threshold": None} | {key: value for key, value in patience.items() if key not in url.query}
    try:
        return create_engine(url, pool_size=12, max_overflow=8, pool_pre_ping=True, connect_args=arguments)
    except ImportError:
        raise Unavailable("PostgreSQL needs psycopg: pip install 'psycopg[binary]'", "missing_package") from None
