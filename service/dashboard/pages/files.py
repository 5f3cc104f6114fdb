"""The files of a problem or workload, and deleting one."""

import functools
from contextlib import suppress
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from kernelloop.errors import NotFound, Refused
from kernelloop.record import Line

from ....problems.spec import Problem
from ...api.blobs import download
from ...api.context import PathId
from ...records.problems import Deleted, refuse_data
from ..editions import Editions
from ..forms import typed_in
from ..listing import Listing, highlight
from ..page_route import page_router
from ..rendering import render
from ..visitors import Posted, Visiting, Visitor

_MOST_SHOWN_BYTES = 100_000
"""Of the files beside the entry. The rest is a link away."""

router = page_router()


class ShownFile(NamedTuple):
    path: str
    size: int
    is_data: bool
    listing: Listing | None = None


def other_files(problem: Problem) -> list[ShownFile]:
    """The user's own come before those that capturing has added."""
    sources, room, shown = problem.sources, _MOST_SHOWN_BYTES, []
    for path in sorted(sources.keys() - {problem.entry}, key=lambda path: ("_support/" in path, path)):
        fits = "_support/" not in path and len(sources[path]) <= room
        room -= fits * len(sources[path])
        shown.append(ShownFile(path, len(sources[path]), False, _listing(sources[path]) if fits else None))
    return shown + [ShownFile(path, blob.size, True) for path, blob in sorted(problem.data.items())]


@router.get("/files/{problem_id}/{path:path}")
def problem_file(visitor: Visiting, problem_id: PathId, path: PathId) -> Response:
    summary = visitor.gateway.problem_summary(problem_id)
    problem = visitor.gateway.problem(summary.id)
    if path not in problem.files:
        raise NotFound(f"{problem.name} has no file {path}.")
    if path not in problem.data:
        return PlainTextResponse(problem.files[path])
    if not visitor.gateway.may_use(summary):
        refuse_data(summary.name)
    return download(problem.data[path])


@router.get("/delete")
def confirm_deletion(
    request: Request, visitor: Visiting, problem: Line | None = None, study: Line | None = None
) -> Response:
    going = _delete(visitor, problem, study, dry_run=True)
    name = visitor.gateway.studies.get(study).workload if study else _name_of(visitor, problem or "")
    return render(request, "delete.html", going=going, name=name, problem=problem, study=study)


@router.post("/delete")
def delete(request: Request, visitor: Visiting, form: Posted) -> Response:
    fields = typed_in(form)
    gone = _delete(visitor, fields.get("problem"), fields.get("study"), dry_run=False)
    return render(request, "delete.html", gone=gone)


def _delete(visitor: Visitor, problem: str | None, study: str | None, *, dry_run: bool) -> Deleted:
    gateway = visitor.gateway
    if not (reference := study or problem):
        raise Refused("Open a problem or a workload, and delete it from its page.", "nothing_named")
    return (gateway.delete_study if study else gateway.delete_problem)(gateway.problem_id(reference), dry_run=dry_run)


def _name_of(visitor: Visitor, reference: str) -> str:
    with suppress(NotFound):
        if (found := visitor.gateway.problem_summary(reference)).id == reference:
            return f"{found.name}, {Editions(visitor.gateway.service.database).of(found.id).label}"
    return reference


@functools.lru_cache(64)
def _listing(content: bytes) -> Listing:
    """A problem's page is made again each second."""
    return highlight(content.decode(errors="replace").replace("\r\n", "\n"))
