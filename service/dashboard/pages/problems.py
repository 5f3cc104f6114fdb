"""One problem, and its forms."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby

from fastapi import Request, Response
from starlette.datastructures import FormData

from kernelloop.errors import NotFound, Refused
from kernelloop.record import Line

from ....agent.settings import RunSettings
from ....problems.rng.patterns import pattern_text
from ....problems.source.catalog import starters
from ....problems.source.uploads import candidate_of_upload
from ....sandbox.options import Options, Rank
from ...api.context import PathId, server_of
from ...records.attempts import Attempt, AttemptFilter, AttemptSummary, Submission
from ...store import attempts, audits, filters
from ..faults import FAULTS, explain
from ..form_files import NO_FILES, FormFiles, KeptFiles
from ..forms import Fields, labels_in, once_key, picked, typed_in
from ..listing import errors_by_line, highlight
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting, Visitor
from .files import other_files
from .workloads import workload_page

router = page_router()


@router.get("/problems/{reference:path}")
def problem_page(
    request: Request, visitor: Visiting, reference: PathId, parent: Line | None = None, starter: str = ""
) -> Response:
    form = _fields_of(visitor.gateway.get(parent, source=True)) if parent else {}
    return _page(request, visitor, reference, form | {"starter": starter})


@router.post("/attempts")
def submit(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(problem: str, fields: dict[str, str], files: FormFiles) -> str:
        files.check()
        if files.all and "source" not in fields:  # So that a refusal shows it, ready to be edited.
            fields["source"] = candidate_of_upload(files.all)
            files.remove(*files.all)
        elif files.all:
            fields = fields | {"source": candidate_of_upload(files.all)}
        if "source" not in fields:
            raise Refused("Paste a candidate's source, or choose its file.", "no_source")
        options = Options.model_validate_json(fields.get("options", "{}"))
        if "compile" in fields:
            options = options.model_copy(update={"baselines": ("eager", "compile")})
        given = {"problem": problem, "source": fields["source"], "options": options}
        given |= {"labels": labels_in(fields.get("labels", "")), **picked(fields, "parent", "hardware", "licence")}
        return f"/attempts/{visitor.gateway.enqueue(Submission.model_validate(given), once_key(fields)).id}"

    return _act_on(request, visitor, form, act)


@router.post("/runs")
def start_run(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(problem: str, fields: Fields, _: FormFiles) -> str:
        settings = RunSettings.model_validate(picked(fields, "model", "attempts", "seconds", "tokens"))
        run = server_of(request).host.start(visitor.caller, problem, settings, fields.get("hardware"), once_key(fields))
        return f"/runs/{run.id}"

    return _act_on(request, visitor, form, act)


@router.post("/audits")
def audit(request: Request, visitor: Visiting, form: Posted) -> Response:
    def act(problem: str, fields: Fields, _: FormFiles) -> str:
        visitor.gateway.request_audit(problem, Options(), fields.get("hardware"))
        return f"/problems/{problem}#audit"

    return _act_on(request, visitor, form, act)


def _act_on(
    request: Request, visitor: Visitor, form: FormData, act: Callable[[str, dict[str, str], FormFiles], str]
) -> Response:
    """Go where `act` says. If it is refused, show the problem's page again, with what was typed and chosen."""
    fields, files = typed_in(form), FormFiles(visitor.gateway, form)
    problem = visitor.gateway.problem_summary(fields.get("problem", "").replace("\0", "")[:200]).id
    try:
        return see(act(problem, fields, files))
    except FAULTS as error:
        return _page(request, visitor, problem, fields, *explain(error), kept=files.keep())


def _fields_of(attempt: Attempt) -> dict[str, str]:
    """The form that would submit it again."""
    options = attempt.options.model_dump(mode="json", exclude_defaults=True, exclude={"baselines"})
    return {
        "parent": attempt.id,
        "source": attempt.source or "",
        "options": json.dumps(options) if options else "",
        "compile": "on" * ("compile" in attempt.options.baselines),
        "labels": "\n".join(f"{key}={value}" for key, value in attempt.labels.items()),
        "licence": attempt.licence or "",
        "hardware": attempt.hardware or "",
    }


def _parent(visitor: Visitor, form: Fields) -> AttemptSummary | None:
    with suppress(NotFound):
        return visitor.gateway.summary(parent) if (parent := form.get("parent", "")).isalnum() else None
    return None


def _page(
    request: Request,
    visitor: Visitor,
    reference: str,
    form: Fields,
    status: int = 200,
    complaint: str = "",
    kept: KeptFiles = NO_FILES,
) -> Response:
    gateway = visitor.gateway
    summary = gateway.problem_summary(reference)
    if summary.format == "workload":
        return workload_page(request, visitor, summary, {}, status, complaint)
    problem, its_own = gateway.problem(summary.id), AttemptFilter(problem_digest=summary.digest)
    source = highlight(problem.source.replace("\r\n", "\n"))
    rank: Rank = "device" if request.query_params.get("rank") == "device" else "call"
    ranked = gateway.leaderboard(summary.id, rank=rank)
    with gateway.service.database.read() as connection:
        again = attempts.measured_again(connection, ranked)
        its_audits = audits.of_problem(connection, summary.digest)
        weakness, tally = audits.weakness(connection, summary.digest), filters.tally(connection, its_own)
    faults = [each.report.error.message for each in its_audits[:1] if each.report and each.report.error]
    kinds = {device.kind for device in gateway.devices()}
    its_starters = [starter for starter in starters(problem) if starter.device in kinds]
    chosen = next((starter.source for starter in its_starters if starter.name == form.get("starter")), "")
    boards = groupby(ranked, lambda leader: (leader.hardware, leader.variant))
    return render(
        request,
        "problem.html",
        status,
        live=f"/problems/{summary.id}{'?rank=device' * (rank == 'device')}",
        problem=summary,
        entry=problem.entry,
        files=other_files(problem),
        may_use=gateway.may_use(summary),
        left_out=request.query_params.getlist("left_out"),
        kept=kept,
        parent=_parent(visitor, form),
        source=source,
        errors=errors_by_line("".join(faults), problem.entry),
        weakness=weakness,
        rank=rank,
        has_device_times=any(each.device_ratio for each in ranked),
        boards=[(key, list(leaders)) for key, leaders in boards],
        again=again,
        tally=tally,
        recent=gateway.attempts(its_own, limit=5).items,
        runs=gateway.runs.page(limit=3, problem_digest=summary.digest).items,
        audits=its_audits,
        pattern_text=pattern_text,
        hardware=sorted({device.hardware for device in gateway.devices()}),
        starters=its_starters,
        form=form,
        draft=form.get("source", chosen),
        complaint=complaint,
    )
