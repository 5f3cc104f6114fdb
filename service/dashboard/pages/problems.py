"""The list of problems, one problem, and its forms."""

from collections.abc import Callable, Mapping
from itertools import groupby

from fastapi import Request, Response
from starlette.datastructures import FormData, UploadFile

from kernelloop.errors import Refused

from ....agent.settings import RunSettings
from ....problems.rng.patterns import pattern_text
from ....problems.source.catalog import starters
from ....problems.text import decode_source
from ....sandbox.options import Options, Rank
from ...api.context import PathId, server_of
from ...records.attempts import Details, Submission
from ...records.common import Line
from ...store import attempts, audits
from ..listing import highlight
from ..page_route import FAULTS, explain, page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting, Visitor

router = page_router()


class _Target(Details):
    """The fields that a problem's forms share."""

    problem: Line


@router.get("/problems")
def problem_list(request: Request, visitor: Visiting) -> Response:
    return render(request, "problems.html", problems=visitor.gateway.problems())


@router.get("/problems/{reference:path}")
def problem_page(
    request: Request, visitor: Visiting, reference: PathId, parent: Line | None = None, starter: str = ""
) -> Response:
    form = {"parent": parent, "source": visitor.gateway.get(parent, source=True).source or ""} if parent else {}
    return _page(request, visitor, reference, form | {"starter": starter})


@router.post("/attempts")
def submit(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(target: _Target, fields: Mapping[str, str]) -> str:
        source, upload = fields.get("source"), form.get("file")
        if isinstance(upload, UploadFile) and upload.filename:
            source = decode_source(upload.file.read())
        if source is None:
            raise Refused("Paste a candidate's source, or choose its file.", "no_source")
        options = Options(baselines=("eager", "compile")) if "compile" in fields else Options()
        return f"/attempts/{visitor.gateway.enqueue(Submission(source=source, options=options, **dict(target))).id}"

    return _act_on(request, visitor, form, act)


@router.post("/runs")
def start_run(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(target: _Target, fields: Mapping[str, str]) -> str:
        settings = RunSettings.model_validate(_picked(fields, "model", "attempts", "seconds", "tokens"))
        return f"/runs/{server_of(request).host.start(visitor.caller, target.problem, settings, target.hardware).id}"

    return _act_on(request, visitor, form, act)


@router.post("/audits")
def audit(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(target: _Target, _: Mapping[str, str]) -> str:
        visitor.gateway.request_audit(target.problem, Options(), target.hardware)
        return f"/problems/{visitor.gateway.problem_summary(target.problem).id}#audit"

    return _act_on(request, visitor, form, act)


def _act_on(
    request: Request, visitor: Visitor, form: FormData, act: Callable[[_Target, Mapping[str, str]], str]
) -> Response:
    """Go where `act` says. If it is refused, show the problem's page again, with what was typed."""
    fields = {name: value for name, value in form.items() if isinstance(value, str) and value.strip()}
    target = _Target.model_validate(_picked(fields, "problem", "parent", "hardware"))
    try:
        return see(act(target, fields))
    except FAULTS as error:
        return _page(request, visitor, target.problem, fields, *explain(error))


def _picked(fields: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: fields[name].strip() for name in names if name in fields}


def _page(
    request: Request, visitor: Visitor, reference: str, form: Mapping[str, str], status: int = 200, complaint: str = ""
) -> Response:
    gateway = visitor.gateway
    summary = gateway.problem_summary(reference)
    problem = gateway.problem(summary.id, text_only=True)
    rank: Rank = "device" if request.query_params.get("rank") == "device" else "call"
    ranked = gateway.leaderboard(summary.id, rank=rank)
    with gateway.service.database.read() as connection:
        again = attempts.measured_again(connection, ranked)
        its_audits = audits.of_problem(connection, summary.digest)
    kinds = {device.kind for device in gateway.devices()}
    its_starters = [starter for starter in starters(problem) if starter.device in kinds]
    chosen = next((starter.source for starter in its_starters if starter.name == form.get("starter")), "")
    boards = groupby(ranked, lambda leader: (leader.hardware, leader.variant))
    return render(
        request,
        "problem.html",
        status,
        live=not complaint and any(each.report is None for each in its_audits),
        problem=summary,
        entry=problem.entry,
        source=highlight(problem.source.replace("\r\n", "\n")),
        rank=rank,
        has_device_times=any(each.device_ratio for each in ranked),
        boards=[(key, list(leaders)) for key, leaders in boards],
        again=again,
        runs=gateway.runs.page(limit=3, problem_digest=summary.digest).items,
        audits=its_audits,
        pattern_text=pattern_text,
        hardware=sorted({device.hardware for device in gateway.devices()}),
        starters=its_starters,
        form=form,
        draft=form.get("source", chosen),
        complaint=complaint,
    )
