"""The list of attempts, one attempt, and two side by side."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, TypeVar, get_args

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from sqlalchemy import select

from kernelloop.record import Line

from ....agent.case_names import CaseNames
from ....agent.prompts.guidance import comparison
from ....optimizer.packaging.package import package_name
from ....problems.bundles import first_lines
from ....sandbox.verdict import Diagnostic, Status
from ...api.bodies import zip_download
from ...api.context import Cursor, PathId
from ...app.direct import DirectGateway
from ...library.exporting import files_of
from ...records.attempts import Attempt, AttemptFilter, Technique
from ...records.common import State
from ...records.techniques import TAGS
from ...store import filters, runs
from ...store.db.schema import boards, problems
from ..draws import side_by_side
from ..editions import Edition, Editions
from ..forms import once_key, typed_in
from ..listing import difference, highlight
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting
from ..wording import figure

T = TypeVar("T", Diagnostic, Technique)

router = page_router()


@router.get("/attempts")
def attempt_list(request: Request, visitor: Visiting, cursor: Cursor = None) -> Response:
    gateway, query = visitor.gateway, request.query_params
    # A form sends its empty fields too.
    given = {name: query[name].strip() for name in AttemptFilter.model_fields if query.get(name, "").strip()}
    where = AttemptFilter.model_validate(given | {"label": list(filter(None, query.getlist("label")))})
    editions = Editions(gateway.service.database)
    versions = editions.named(where.problem) if where.problem else []
    where = _of_version(where, versions, query.get("version"))
    # Equal contents are one problem under any name, as on every other page.
    digests = [each.problem.digest for each in versions if where.problem_digest in (None, each.problem.digest)]
    by_contents = dict(where) | {"problem": None, "digests": digests}
    found = filters.ContentsFilter.model_validate(by_contents) if versions else where
    with gateway.service.database.read() as connection:
        tally = filters.tally(connection, found.model_copy(update={"status": None}))
        named = select(problems.c.id).filter_by(digest=where.problem_digest).order_by(problems.c.version.nulls_last())
        contents_of = connection.scalar(named.limit(1)) if where.problem_digest and not versions else None
        hardware = set(connection.scalars(select(boards.c.hardware).distinct()))
    hardware |= {device.hardware for device in gateway.devices()} | set(filter(None, [where.hardware]))
    return render(
        request,
        "attempts.html",
        live=cursor is None,
        page=gateway.attempts(found, cursor=cursor),
        cursor=cursor,
        where=where,
        filtered=where != AttemptFilter(),
        problems=gateway.problems(),
        editions=editions,
        versions=versions,
        contents=contents_of and editions.of(contents_of),
        tally=tally,
        menus=[
            ("status", "Verdict", ("failed", *get_args(Status), "cancelled")),
            ("state", "State", get_args(State)),
            ("hardware", "Hardware", sorted(hardware)),
            ("tag", "Technique", sorted(TAGS)),
        ],
    )


@router.get("/attempts/{attempt_id}")
def attempt_page(request: Request, visitor: Visiting, attempt_id: PathId) -> Response:
    gateway = visitor.gateway
    attempt = _with_case_names(gateway, gateway.get(attempt_id, source=True))
    parent = gateway.get(attempt.parent, source=True) if attempt.parent else None
    with gateway.service.database.read() as connection:
        proposal = runs.proposal_of(connection, attempt_id)
        asked = runs.request_behind(connection, attempt_id)
    verdict, source = attempt.verdict, highlight(attempt.source or "")
    return render(
        request,
        "attempt.html",
        live=verdict is None or any(again.reason is None for again in attempt.verifications),
        rechecks=gateway.get(attempt.verifies).verifications if attempt.verifies else attempt.verifications,
        attempt=attempt,
        proposal=proposal,
        asked=asked,
        source=source,
        errors=_by_line(
            _in_whole_source(each, attempt.source or "") for each in (verdict.diagnostics if verdict else [])
        ),
        techniques=_by_line(attempt.techniques),
        draws=side_by_side(verdict.draws) if verdict and verdict.draws else [],
        parent=parent,
        hunks=parent and difference(highlight(parent.source or ""), source),
        against_parent=_against(gateway, attempt, parent),
        children=gateway.attempts(AttemptFilter(parent=attempt_id), limit=1).items,
    )


@router.get("/attempts/{attempt_id}/source")
def attempt_source(visitor: Visiting, attempt_id: PathId) -> Response:
    return PlainTextResponse(visitor.gateway.get(attempt_id, source=True).source)


@router.get("/attempts/{attempt_id}/export")
def attempt_export(visitor: Visiting, attempt_id: PathId) -> Response:
    attempt = visitor.gateway.get(attempt_id, source=True)
    folder = package_name(f"{attempt.problem}_kernel")
    return zip_download(files_of(visitor.gateway, attempt, folder), folder)


@router.post("/attempts/{attempt_id}/cancel")
def cancel(visitor: Visiting, _: Posted, attempt_id: PathId) -> Response:
    return see(f"/attempts/{visitor.gateway.cancel(attempt_id).id}")


@router.post("/attempts/{attempt_id}/verify")
def verify(visitor: Visiting, form: Posted, attempt_id: PathId) -> Response:
    return see(f"/attempts/{visitor.gateway.verify(attempt_id, once_key(typed_in(form))).id}")


@router.get("/compare")
def compare(request: Request, visitor: Visiting, id: Annotated[list[Line], Query(default_factory=list)]) -> Response:
    if len(id) != 2:
        return render(request, "compare.html", ids=id, pair=None)
    first, second = (visitor.gateway.get(each.strip(), source=True) for each in id)
    return render(
        request,
        "compare.html",
        live=first.verdict is None or second.verdict is None,
        ids=id,
        pair=(first, second),
        finding=_finding(visitor.gateway, first, second),
        hunks=difference(highlight(first.source or ""), highlight(second.source or "")),
    )


def _of_version(where: AttemptFilter, versions: list[Edition], version: str | None) -> AttemptFilter:
    """A name means its newest version, unless another is chosen. Without a name, a chosen version means nothing."""
    digest = (version if versions else None) or where.problem_digest
    if digest == "all" or len(versions) == 1:
        digest = None
    elif versions and digest not in [each.problem.digest for each in versions]:
        digest = versions[0].problem.digest
    return where.model_copy(update={"problem_digest": digest})


def _in_whole_source(error: Diagnostic, source: str) -> Diagnostic:
    before = first_lines(source).get(error.file, 0) if error.file else 0
    return error.model_copy(update={"line": error.line and error.line + before})


def _by_line(notes: Iterable[T]) -> dict[int | None, list[T]]:
    found: defaultdict[int | None, list[T]] = defaultdict(list)
    for note in notes:
        found[note.line].append(note)
    return dict(found)


def _with_case_names(gateway: DirectGateway, attempt: Attempt) -> Attempt:
    if attempt.verdict is None or gateway.problem_summary(attempt.problem_id).format != "captured":
        return attempt
    names = CaseNames(gateway.problem(attempt.problem_id))
    return attempt.model_copy(update={"verdict": names.in_verdict(attempt.verdict)})


def _against(gateway: DirectGateway, attempt: Attempt, parent: Attempt | None) -> str:
    if not (parent and parent.verdict and parent.ratio and attempt.verdict and attempt.ratio):
        return ""
    return comparison(attempt.verdict, parent.verdict) if _same_problem(gateway, attempt, parent) else ""


def _same_problem(gateway: DirectGateway, first: Attempt, second: Attempt) -> bool:
    """By its contents, whatever its name and version."""
    return len({(gateway.problem_summary(each.problem_id).digest, each.variant) for each in (first, second)}) == 1


def _finding(gateway: DirectGateway, first: Attempt, second: Attempt) -> str:
    if not _same_problem(gateway, first, second):
        return "They are for different problems or settings, so their times are not ranked."
    speedups = [each.verdict.speedup["eager"] for each in (first, second) if each.verdict and each.verdict.speedup]
    if len(speedups) < 2 or not (first.is_usable and second.is_usable):
        return "They are not both correct and timed, so neither is called faster."
    if first.hardware != second.hardware:
        return "They ran on different hardware, so their times are not ranked."
    if first.checker_version != second.checker_version:
        return "Different versions of the checker judged them, so their times are not ranked."
    slow, fast = sorted(speedups, key=lambda speedup: speedup.ratio)
    if fast.low <= slow.high:
        return "Their intervals overlap, so neither is known to be faster."
    return f"The {'first' if fast is speedups[0] else 'second'} is {figure(fast.ratio / slow.ratio)} times as fast."
