"""Routes for problems, their audits and their leaderboards."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from kernelloop.record import Line

from ...agent.ledger import Memory, Winner
from ...problems.blobs import Blob, Content
from ...sandbox.options import Rank
from ..records.attempts import AttemptSummary
from ..records.common import Page
from ..records.problems import Audit, Deleted, ProblemDetail, ProblemSummary, StoredBlob, refuse_data
from .bodies import AuditRequest, NamedProblem
from .context import Acting, Cursor, DryRun, Limit, PathId, Wait
from .waiting import wait_until

router = APIRouter(prefix="/v1", tags=["problems"])


@router.post("/problems")
def add_problem(
    body: NamedProblem,
    gateway: Acting,
    claim_name: Annotated[bool, Query(description="False stores it for use by id, and leaves the name alone.")] = True,
    share: Annotated[bool, Query(description="Let every token read its data files, and run code on them.")] = False,
) -> ProblemSummary:
    """Other contents under a known name make a new version. Old attempts keep theirs."""
    return gateway.add_problem(body.problem(gateway), register=claim_name, share=share)


@router.get("/problems")
def list_problems(gateway: Acting, cursor: Cursor = None, limit: Limit = 1000) -> Page[ProblemSummary]:
    """The built-in problems and the newest version of each registered one, by name."""
    rest = [problem for problem in gateway.problems() if problem.name > (cursor or "")]
    return Page[ProblemSummary](items=rest[:limit], next=rest[limit - 1].name if len(rest) > limit else None)


@router.get("/problems/{id:path}", response_model=ProblemDetail)
def get_problem(
    id: PathId, gateway: Acting, include: Literal["files", "sources"] | None = None
) -> ProblemDetail | StreamingResponse:
    """By id, name or `name@version`. `files` includes its data, which is for its owners and for admins."""
    summary = gateway.problem_summary(id)
    problem, may_use = gateway.problem(summary.id), gateway.may_use(summary)
    blobs = {path: StoredBlob.of(blob) for path, blob in problem.data.items()}
    detail = ProblemDetail(**dict(summary), entry=problem.entry, source=problem.source, blobs=blobs, may_use=may_use)
    if include is None:
        return detail
    if include == "files" and not may_use:
        refuse_data(summary.name)
    files = {**problem.sources, **(problem.data if include == "files" else {})}
    return StreamingResponse(_with_files(detail, files), media_type="application/json")


@router.delete("/problems/{id:path}")
def delete_problem(id: PathId, gateway: Acting, dry_run: DryRun = False) -> Deleted:
    """A problem or workload, with its attempts, runs and studies. A name means all its versions."""
    return gateway.delete_problem(id, dry_run=dry_run)


@router.post("/audits", status_code=202)
def request_audit(body: AuditRequest, gateway: Acting) -> Audit:
    """Run a problem's reference, unless that has been done with these settings on this model of device."""
    return gateway.request_audit(body.problem_id(gateway), body.on_device(body.options), body.hardware)


@router.get("/audits/{id}")
async def get_audit(id: PathId, request: Request, gateway: Acting, wait: Wait = 0) -> Audit:
    return await wait_until(request, id, lambda: gateway.audit(id), lambda audit: audit.state == "done", wait)


@router.get("/leaderboard")
def get_leaderboard(problem: Line, gateway: Acting, limit: Limit = 10, rank: Rank = "call") -> Page[AttemptSummary]:
    """The best correct attempts: up to `limit` for each hardware and variant, by the low end of the speed-up."""
    return Page[AttemptSummary](items=gateway.leaderboard(problem, limit=limit, rank=rank))


@router.get("/memory")
def get_memory(problem: Line, gateway: Acting, device: Literal["cpu", "cuda"] = "cuda") -> Memory:
    """The winners of the most similar problems, and the kinds of failure met at those and at this one."""
    return gateway.memory(problem, device)


@router.get("/memory/winners")
def get_winners_by_structure(
    structure: Annotated[list[Line], Query()], gateway: Acting, device: Literal["cpu", "cuda"] = "cuda"
) -> Page[Winner]:
    """Your best kernels for recorded modules with one of these `structures` of a `recording.json`."""
    return Page[Winner](items=gateway.winners_by_structure(structure, device))


def _with_files(detail: ProblemDetail, files: Mapping[str, Content]) -> Iterator[bytes]:
    """Its JSON in pieces, so that no file is held whole."""
    yield detail.model_dump_json(exclude={"files"}).encode().removesuffix(b"}") + b',"files":{'
    for place, (path, content) in enumerate(files.items()):
        yield f'{"," * bool(place)}{json.dumps(path)}:"'.encode()
        rest = b""
        for chunk in Blob.of(content).chunks():
            rest += chunk
            whole = len(rest) // 3 * 3  # Base64 pads anything else.
            yield base64.b64encode(rest[:whole])
            rest = rest[whole:]
        yield base64.b64encode(rest) + b'"'
    yield b"}}"
