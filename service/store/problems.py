"""Problems. Contents are stored once, however many names and versions point to them."""

import functools
import re
import time
from typing import Any

from sqlalchemy import Connection, Row, and_, bindparam, func, insert, select

from kernelloop.errors import NotFound, Refused

from ...problems.blobs import MOST_SOURCE_BYTES, Blob, Content, FileSet, content_of
from ...problems.formats.table import format_of
from ...problems.source import catalog
from ...problems.spec import Problem
from ..records.ids import problem_id
from ..records.problems import ProblemSummary, refuse_data
from .db.blob_folder import BlobFolder
from .db.database import insert_new
from .db.schema import problem_blobs, problem_contents, problem_sources, problems

_CONTROL = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_SUMMARIES = select(problems, *problem_contents.c["format", "summary", "data_bytes"]).join_from(
    problems, problem_contents
)
_BY_ID = _SUMMARIES.where(problems.c.id == bindparam("id"))


def keep(connection: Connection, problem: Problem) -> ProblemSummary:
    """Store a problem without giving it a claim on its name."""
    if (known := _by_id(connection, problem_id(problem))) is not None:
        return known
    _store_contents(connection, problem)
    _store_name(connection, problem, None)
    return find(connection, problem_id(problem))


def register(connection: Connection, problem: Problem) -> ProblemSummary:
    """Make the problem's name mean this problem from now on."""
    _store_contents(connection, problem)
    # A second pass finds what the first one stored, or what someone else stored at the same moment.
    while (newest := _by_name(connection, problem.name)) is None or newest.digest != problem.digest:
        _store_name(connection, problem, (newest.version or 0) + 1 if newest else 1)
    return newest


def find(connection: Connection, reference: str) -> ProblemSummary:
    """By id, registered name, `name@version` or built-in name. A built-in problem need not be stored yet."""
    name, _, version = reference.rpartition("@")
    found = _by_id(connection, reference) or _by_name(connection, reference)
    if found is None and name and re.fullmatch(r"[0-9]{1,9}", version):
        found = _by_name(connection, name, int(version))
    found = found or next((each for each in _builtins() if reference in (each.name, each.id)), None)
    if found is None:
        raise NotFound(f"There is no problem {reference!r}. `kernelloop problems list` shows them.", "unknown_problem")
    return found


def find_stored(connection: Connection, reference: str) -> ProblemSummary:
    """As `find`, in a transaction that goes on to refer to the problem."""
    found = find(connection, reference)
    return keep(connection, catalog.builtin_problem(found.name)) if found.created_at is None else found


def load(connection: Connection, summary: ProblemSummary, folder: BlobFolder | None = None) -> Problem:
    """Its data stays in `folder` until it is read. Without a folder, reading it is refused."""
    if summary.created_at is None:
        return catalog.builtin_problem(summary.name)
    key = {"digest": summary.digest}
    rows = connection.execute(select(problem_sources).filter_by(**key).order_by("path"))
    files: dict[str, Content] = {row.path: row.content for row in rows}
    for row in connection.execute(select(problem_blobs).filter_by(**key).order_by("path")):
        withheld = Blob(functools.partial(refuse_data, summary.name), row.size, row.blob)
        files[row.path] = folder.blob(row.blob, row.size) if folder else withheld
    # Read last: if it is still there, the problem was not deleted halfway through.
    if (entry := connection.scalar(select(problem_contents.c.entry).filter_by(**key))) is None:
        raise NotFound(f"The problem {summary.name!r} has been deleted.", "unknown_problem")
    return Problem(name=summary.name, format=summary.format, entry=entry, files=FileSet(files))


def check_storable(problem: Problem) -> None:
    for name in (problem.name, *problem.files):
        if not 0 < len(name) <= 200 or _CONTROL.search(name):
            raise Refused(f"{name[:200]!r} cannot name a problem or its file: use 1 to 200 characters.", "bad_name")
    if Blob.of(content_of(problem.files, problem.entry)).size > MOST_SOURCE_BYTES:
        raise Refused(f"{problem.entry} is too large to be source.", "too_large", 413)


def named(connection: Connection) -> list[ProblemSummary]:
    """What each name means now."""
    newest = select(problems.c.name, func.max(problems.c.version).label("version")).group_by("name").subquery()
    current = _SUMMARIES.join(newest, and_(newest.c.name == problems.c.name, newest.c.version == problems.c.version))
    by_name = {each.name: each for each in (*_builtins(), *map(_summary, connection.execute(current)))}
    return [by_name[name] for name in sorted(by_name)]


def versions(connection: Connection, name: str, limit: int = 50) -> list[ProblemSummary]:
    """Each different problem of this name: the registered ones, the built-in one, and then the rest, newest first."""
    order = (problems.c.version.desc().nulls_last(), problems.c.created_at.desc())
    stored = map(_summary, connection.execute(_SUMMARIES.where(problems.c.name == name).order_by(*order).limit(limit)))
    found = [*(each for each in _builtins() if each.name == name), *stored]
    by_digest: dict[str, ProblemSummary] = {}
    for each in sorted(found, key=lambda each: each.version is None):
        by_digest.setdefault(each.digest, each)
    return list(by_digest.values())


def unnamed(connection: Connection) -> list[ProblemSummary]:
    """Those that came with an attempt: of each name, the newest."""
    stored = connection.execute(_SUMMARIES.where(problems.c.version.is_(None)).order_by(problems.c.created_at))
    return list({each.name: each for each in map(_summary, stored)}.values())


def is_builtin(problem: ProblemSummary) -> bool:
    return any(each.id == problem.id for each in _builtins())


def _by_id(connection: Connection, reference: str) -> ProblemSummary | None:
    row = connection.execute(_BY_ID, {"id": reference}).first()
    return _summary(row) if row else None


def _by_name(connection: Connection, name: str, version: int | None = None) -> ProblemSummary | None:
    which = problems.c.version.is_not(None) if version is None else problems.c.version == version
    newest = _SUMMARIES.where(problems.c.name == name, which).order_by(problems.c.version.desc()).limit(1)
    row = connection.execute(newest).first()
    return _summary(row) if row else None


def _store_name(connection: Connection, problem: Problem, version: int | None) -> None:
    row = {"id": problem_id(problem, version), "name": problem.name, "version": version, "digest": problem.digest}
    connection.execute(insert_new(connection, problems), row | {"created_at": time.time()})


def _store_contents(connection: Connection, problem: Problem) -> None:
    """Its data files must be in the blob folder already."""
    key, data = {"digest": problem.digest}, problem.data
    row = key | {"format": problem.format, "entry": problem.entry, "summary": _one_line(problem)}
    row |= {"data_bytes": sum(blob.size for blob in data.values())}
    if connection.scalar(insert_new(connection, problem_contents).returning(problem_contents.c.digest), row) is None:
        return
    sources = [key | {"path": path, "content": content} for path, content in problem.sources.items()]
    connection.execute(insert(problem_sources), sources)
    if blobs := [key | {"path": path, "blob": blob.digest, "size": blob.size} for path, blob in data.items()]:
        connection.execute(insert(problem_blobs), blobs)


def _one_line(problem: Problem) -> str:
    return _CONTROL.sub(" ", format_of(problem).summary(problem))[:300]


@functools.cache
def _builtins() -> list[ProblemSummary]:
    return [
        ProblemSummary(
            id=problem_id(each), name=each.name, digest=each.digest, format=each.format, summary=_one_line(each)
        )
        for each in map(catalog.builtin_problem, catalog.builtin_names())
    ]


def _summary(row: Row[Any]) -> ProblemSummary:
    hides = row.version is not None and any(x.name == row.name and x.digest != row.digest for x in _builtins())
    return ProblemSummary.model_validate(row._asdict() | {"hides_builtin": hides})
