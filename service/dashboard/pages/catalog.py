"""The list of problems, and adding one."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from fastapi import Request, Response

from kernelloop.errors import NotFound, Refused
from kernelloop.record import Line

from ....problems.source import catalog
from ....problems.spec import Problem
from ....sandbox.options import Options
from ...records.attempts import AttemptSummary, Tally
from ...records.problems import ProblemSummary
from ...store import attempts, filters, problems
from ..faults import FAULTS, explain
from ..forms import Fields, typed_in, uploads
from ..listing import errors_by_line, highlight
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting, Visitor

_ROWS = 100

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
    old = like and visitor.gateway.problem(like)
    return _form(request, {"name": old.name, "source": old.source} if old else {"source": catalog.starting_point()})


@router.post("/problems")
def add_problem(request: Request, visitor: Visiting, form: Posted) -> Response:
    fields, files = typed_in(form), uploads(form)
    if len(files) == 1:
        fields.setdefault("name", PurePath(*files).stem)
    try:
        problem = _problem_in(fields, files)
        if (taken := _what_it_replaces(visitor, problem)) and fields.get("replace") != problem.name:
            return _form(request, fields, 409, taken=taken)
        added = visitor.gateway.add_problem(problem)
    except FAULTS as error:
        return _form(request, fields, *explain(error))
    with suppress(*FAULTS):  # It is stored, and its page offers the audit.
        if added.format != "workload":
            visitor.gateway.request_audit(added.id, Options())
    return see(f"/problems/{added.id}")


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def _problem_in(fields: Fields, files: dict[str, bytes]) -> Problem:
    if not (name := fields.get("name", "").strip()):
        raise Refused("Give the problem a name.", "no_name")
    if len(files) > 1:
        return catalog.problem_from_files(name, files)
    return catalog.problem_from_source(name, fields.get("source", ""))


def _what_it_replaces(visitor: Visitor, problem: Problem) -> ProblemSummary | None:
    with suppress(NotFound):
        old = visitor.gateway.problem_summary(problem.name)
        return old if old.digest != problem.digest else None
    return None


def _form(
    request: Request, form: Fields, status: int = 200, complaint: str = "", taken: ProblemSummary | None = None
) -> Response:
    errors = errors_by_line(complaint, "problem.py")
    source = errors and highlight(form.get("source", "").replace("\r\n", "\n"))
    values = {"form": form, "complaint": complaint, "taken": taken, "errors": errors, "source": source}
    return render(request, "add_problem.html", status, **values)
