"""The lists of workloads and studies, one workload, and one study."""

from fastapi import Request, Response

from ...api.context import Cursor, PathId
from ...api.workloads import export_study
from ...records.problems import ProblemSummary
from ...store import problems, runs
from ..faults import FAULTS, explain
from ..forms import Fields, once_key, typed_in
from ..listing import highlight
from ..page_route import page_router, see
from ..rendering import render
from ..study_form import FURTHER_FIELDS, USUAL_FIELDS, fields_of, settings_in
from ..visitors import Posted, Visiting, Visitor
from .files import other_files

router = page_router()


@router.get("/workloads")
def study_list(request: Request, visitor: Visiting, cursor: Cursor = None) -> Response:
    with visitor.gateway.service.database.read() as connection:
        newest = {each.name: each for each in (*problems.unnamed(connection), *problems.named(connection))}
    workloads = [newest[name] for name in sorted(newest) if newest[name].format == "workload"]
    page = visitor.gateway.studies.page(cursor, 30)
    return render(request, "workloads/list.html", live=cursor is None, workloads=workloads, page=page, cursor=cursor)


def workload_page(
    request: Request, visitor: Visitor, summary: ProblemSummary, form: Fields, status: int = 200, complaint: str = ""
) -> Response:
    workload = visitor.gateway.problem(summary.id)
    return render(
        request,
        "workloads/workload.html",
        status,
        live=f"/problems/{summary.id}",
        problem=summary,
        entry=workload.entry,
        source=highlight(workload.source.replace("\r\n", "\n")),
        files=other_files(workload),
        may_use=visitor.gateway.may_use(summary),
        studies=visitor.gateway.studies.page(workload=summary.name).items,
        usual_fields=USUAL_FIELDS,
        further_fields=FURTHER_FIELDS,
        form=form,
        complaint=complaint,
    )


@router.post("/workloads")
def start_study(request: Request, visitor: Visiting, form: Posted) -> Response:
    fields = typed_in(form)
    workload = visitor.gateway.problem_summary(fields.get("problem", "").replace("\0", "")[:200])
    try:
        study = visitor.gateway.studies.create(workload.id, settings_in(fields), hosted=True, key=once_key(fields))
    except FAULTS as error:
        return workload_page(request, visitor, workload, fields, *explain(error))
    return see(f"/workloads/{study.id}")


@router.get("/workloads/{study_id}")
def study_page(request: Request, visitor: Visiting, study_id: PathId) -> Response:
    study = visitor.gateway.studies.get(study_id)
    with visitor.gateway.service.database.read() as connection:
        its_runs = runs.of_study(connection, study_id)
    return render(
        request,
        "workloads/study.html",
        live=study.state != "done",
        study=study,
        decisions={each.target: each for each in study.progress.decisions},
        runs=its_runs,
        asked_a_command=any(run.asked_a_command for run in its_runs),
    )


@router.get("/workloads/{study_id}/again")
def study_again(request: Request, visitor: Visiting, study_id: PathId) -> Response:
    """Its workload's page, with the form filled in as it was for this study."""
    study = visitor.gateway.studies.get(study_id)
    return workload_page(request, visitor, visitor.gateway.problem_summary(study.problem_id), fields_of(study.settings))


@router.post("/workloads/{study_id}/resume")
def resume(visitor: Visiting, _: Posted, study_id: PathId) -> Response:
    return see(f"/workloads/{visitor.gateway.studies.resume(study_id).id}")


@router.post("/workloads/{study_id}/stop")
def stop(visitor: Visiting, _: Posted, study_id: PathId) -> Response:
    return see(f"/workloads/{visitor.gateway.studies.stop(study_id).id}")


@router.get("/workloads/{study_id}/export")
def study_export(visitor: Visiting, study_id: PathId) -> Response:
    return export_study(study_id, visitor.gateway)
