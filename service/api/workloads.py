"""Routes for studies of workloads."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ...optimizer.packaging.package import package_name
from ...optimizer.records import Study, StudyProgress, StudySettings
from ..records.common import Page
from ..records.problems import Deleted
from ..workloads.backend import package_of
from .bodies import StudyRequest, zip_download
from .context import Acting, Cursor, DryRun, IdempotencyKey, Limit, PathId, Wait
from .waiting import EVENT_STREAM, event_stream, wait_until

_BYTES = {"schema": {"type": "string", "format": "binary"}}

router = APIRouter(prefix="/v1/workloads", tags=["workloads"])


@router.post("", status_code=202)
def start_study(body: StudyRequest, gateway: Acting, idempotency_key: IdempotencyKey = None) -> Study:
    """Profile a workload on one of the server's devices, and with `optimize` make it faster."""
    workload = gateway.problem_id(body.workload if isinstance(body.workload, str) else body.workload.problem(gateway))
    settings = StudySettings(**{name: getattr(body, name) for name in StudySettings.model_fields})
    return gateway.studies.create(workload, settings, hosted=body.hosted, key=idempotency_key)


@router.get("")
def list_studies(gateway: Acting, cursor: Cursor = None, limit: Limit = 50) -> Page[Study]:
    """Newest first."""
    return gateway.studies.page(cursor, limit)


@router.get("/{id}")
async def get_study(id: PathId, request: Request, gateway: Acting, wait: Wait = 0) -> Study:
    return await wait_until(request, id, lambda: gateway.studies.get(id), lambda study: study.state == "done", wait)


@router.delete("/{id}")
def delete_study(id: PathId, gateway: Acting, dry_run: DryRun = False) -> Deleted:
    """With the targets that only it has recorded, and their runs. Its workload stays."""
    return gateway.delete_study(id, dry_run=dry_run)


@router.get("/{id}/events", **EVENT_STREAM)
async def follow_study(id: PathId, request: Request, gateway: Acting) -> StreamingResponse:
    """Server-sent events: `progress` for each change, then `done`. The data is the study."""
    return await event_stream(request, id, lambda: gateway.studies.get(id))


@router.post("/{id}/stop")
def stop_study(id: PathId, gateway: Acting) -> Study:
    return gateway.studies.stop(id)


@router.post("/{id}/resume")
def resume_study(id: PathId, gateway: Acting) -> Study:
    """Go on in the server with a study that was cut short, with its own settings. With a `model`, it takes an admin."""
    return gateway.studies.resume(id)


@router.get("/{id}/export", response_class=Response, responses={200: {"content": {"application/zip": _BYTES}}})
def export_study(id: PathId, gateway: Acting) -> Response:
    """The package with `accelerate(model)`, as a zip file."""
    study = gateway.studies.get(id)
    folder = package_name(f"fast_{study.workload}")
    return zip_download(package_of(gateway, study, folder), folder)


@router.post("/{id}/progress")
def save_study(id: PathId, body: StudyProgress, gateway: Acting) -> Study:
    """For a study that a client carries out."""
    return gateway.studies.save(id, body)
