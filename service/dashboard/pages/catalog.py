"""The list of problems, and adding one."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

from fastapi import Request, Response

from kernelloop.errors import NotFound, Refused
from kernelloop.record import Line

from ....problems.blobs import FileSet, content_of
from ....problems.formats.files import python_source
from ....problems.source import catalog
from ....problems.source.archives import without_top_folder
from ....problems.source.uploads import entry_among, holds_problem, problem_of_upload
from ....problems.spec import Problem
from ....sandbox.options import Options
from ...records.attempts import AttemptSummary, Tally
from ...records.problems import ProblemSummary
from ...store import attempts, filters, problems
from ..faults import FAULTS, explain
from ..form_files import NO_FILES, FormFiles, KeptFiles
from ..forms import Fields, typed_in
from ..listing import errors_by_line, highlight
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting, Visitor

_ROWS = 100
_MOST_NAMED = 10

router = page_router()


class Listed(NamedTuple):
    problem: ProblemSummary
    tally: Tally
    best: AttemptSummary | None
    """On whatever hardware, for the problem as it is declared."""


Order = Literal["name", "newest", "attempts", "failed", "speed-up"]
_ORDERS: dict[Order, Callable[[Listed], Any]] = {
    "name": lambda _: 0,
    "newest": lambda row: -row.problem.created_at.timestamp() if row.problem.created_at else 0,
    "attempts": lambda row: -row.tally.total,
    "failed": lambda row: -row.tally.failed,
    "speed-up": lambda row: (row.best.weak_problem, -(row.best.low or 0)) if row.best else (True, 0),
}


@router.get("/problems")
def problem_list(request: Request, visitor: Visiting, q: str = "", sort: Order = "name", page: int = 1) -> Response:
    with visitor.gateway.service.database.read() as connection:
        found = problems.named(connection)
        known = {(each.name, each.digest) for each in found}
        found += [each for each in problems.unnamed(connection) if (each.name, each.digest) not in known]
        tallies = filters.tallies_by_problem(connection)
        leaders = sorted(attempts.leaders(connection, limit=10_000), key=lambda each: each.low or 0)
        best = {problems.find(connection, each.problem_id).digest: each for each in leaders if not each.variant}
    words = _words(q)
    matching = [x for x in found if all(word in " ".join(_words(f"{x.name} {x.summary} {x.format}")) for word in words)]
    matching.sort(key=lambda each: catalog.in_natural_order(each.name))
    rows = sorted((Listed(x, tallies.get(x.digest, Tally()), best.get(x.digest)) for x in matching), key=_ORDERS[sort])
    pages = max(1, -(-len(rows) // _ROWS))
    page = min(max(page, 1), pages)
    shown = rows[(page - 1) * _ROWS : page * _ROWS]
    return render(
        request, "problems.html", rows=shown, count=len(rows), q=q, sort=sort, orders=_ORDERS, page=page, pages=pages
    )


@router.get("/add-problem")
def problem_form(request: Request, visitor: Visiting, like: Line | None = None) -> Response:
    if like is None:
        return _form(request, {"source": catalog.starting_point()}, NO_FILES)
    old = visitor.gateway.problem(like := visitor.gateway.problem_summary(like).id)
    others = FileSet({path: content_of(old.files, path) for path in old.files if path != old.entry})
    return _form(
        request, {"name": old.name, "source": old.source, "entry": old.entry, "like": like}, KeptFiles.of(others)
    )


@router.post("/problems")
def add_problem(request: Request, visitor: Visiting, form: Posted) -> Response:
    fields, files = typed_in(form), FormFiles(visitor.gateway, form)
    try:
        _settle_source(fields, files)
        problem, left_out = _problem_in(fields, files)
        if (taken := _what_it_replaces(visitor, problem)) and fields.get("replace") != problem.name:
            return _form(request, fields, files.keep(), 409, taken=taken)
        added = visitor.gateway.add_problem(problem)
    except FAULTS as error:
        return _form(request, fields, files.keep(), *explain(error))
    with suppress(*FAULTS):  # It is stored, and its page offers the audit.
        if added.format != "workload":
            visitor.gateway.request_audit(added.id, Options())
    return see(f"/problems/{added.id}?{urlencode({'left_out': left_out[:_MOST_NAMED]}, doseq=True)}".removesuffix("?"))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _settle_source(fields: dict[str, str], files: FormFiles) -> None:
    """The example gives way to any file. Where nothing is typed, the main file's text becomes the source."""
    if files.were_sent and fields.get("source", "").split() == catalog.starting_point().split():
        del fields["source"]
    if len(files.names) == 1 and ("source" not in fields or holds_problem(files.chosen)):
        fields.setdefault("name", PurePath(files.names[0]).stem)
    unwrapped = without_top_folder(files.chosen)
    if holds_problem(unwrapped) or not ("source" in fields or files.kept):
        files.chosen = unwrapped
    if holds_problem(files.chosen) or "source" not in fields:
        fields.pop("entry", None)
    if "source" not in fields and (entry := entry_among(files.all)):
        fields["source"] = python_source(entry, files.all[entry])
        fields["entry"] = entry if entry.endswith(".py") else "problem.py"
        files.remove(entry)


def _problem_in(fields: Fields, files: FormFiles) -> tuple[Problem, list[str]]:
    """With the files that it has no use for."""
    files.check()
    if not (name := fields.get("name", "").strip()):
        raise Refused("Give the problem a name.", "no_name")
    given, entry = files.all, fields.get("entry")
    if entry or not given or ("source" in fields and not holds_problem(given)):
        entry = entry or "problem.py"
        given = FileSet({entry: fields.get("source", "").encode(errors="replace")}) | given
    problem = problem_of_upload(name, given, entry)
    main = entry or entry_among(given)
    left_out = [path for path in files.all if path not in problem.files and path != main]
    if entry and "entry" not in fields and left_out and len(left_out) == len(files.all):
        message = f"The source does not use {left_out[0]}. Leave that out, or empty the source to add it instead."
        raise Refused(message, "unused_files")
    return problem, left_out


def _what_it_replaces(visitor: Visitor, problem: Problem) -> ProblemSummary | None:
    with suppress(NotFound):
        old = visitor.gateway.problem_summary(problem.name)
        return old if old.digest != problem.digest else None
    return None


def _form(
    request: Request,
    form: Fields,
    kept: KeptFiles,
    status: int = 200,
    complaint: str = "",
    taken: ProblemSummary | None = None,
) -> Response:
    errors = errors_by_line(complaint, form.get("entry", "problem.py"))
    source = errors and highlight(form.get("source", "").replace("\r\n", "\n"))
    values = {"form": form, "complaint": complaint, "taken": taken, "errors": errors, "source": source}
    return render(request, "add_problem.html", status, kept=kept, **values)
