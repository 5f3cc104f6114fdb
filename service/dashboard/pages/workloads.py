"""The list of studies of workloads, and one study."""

from fastapi import Request, Response

from ....agent.settings import RunSettings
from ....optimizer.records import StudySettings
from ...api.context import Cursor, PathId, server_of
from ...api.workloads import export_study
from ..forms import once_key, picked, typed_in
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting

router = page_router()


@router.get("/workloads")
def study_list(request: Request, visitor: Visiting, cursor: Cursor = None) -> Response:
    page = visitor.gateway.studies.page(cursor, 30)
    return render(request, "workloads/list.html", live=cursor is None, page=page, cursor=cursor)


@router.post("/workloads")
def start_study(request: Request, visitor: Visiting, form: Posted) -> Response:
    fields = typed_in(form)
    workload = visitor.gateway.problem_summary(fields.get("problem", "").replace("\0", "")[:200]).id
    settings = StudySettings(optimize="optimize" in fields, search=RunSettings.model_validate(picked(fields, "model")))
    return see(
        f"/workloads/{server_of(request).studies.start(visitor.gateway, workload, settings, once_key(fields)).id}"
    )


@router.get("/workloads/{study_id}")
def study_page(request: Request, visitor: Visiting, study_id: PathId) -> Response:
    study = visitor.gateway.studies.get(study_id)
    decisions = {each.target: each for each in study.progress.decisions}
    return render(request, "workloads/study.html", live=study.state != "done", study=study, decisions=decisions)


@router.post("/workloads/{study_id}/stop")
def stop(visitor: Visiting, _: Posted, study_id: PathId) -> Response:
    return see(f"/workloads/{visitor.gateway.studies.stop(study_id).id}")


@router.get("/workloads/{study_id}/export")
def study_export(visitor: Visiting, study_id: PathId) -> Response:
    return export_study(study_id, visitor.gateway)
