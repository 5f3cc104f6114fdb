"""Routes for problems, their audits and their leaderboards."""

import base64
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request

from kernelloop.record import Line

from ...agent.ledger import Memory
from ...sandbox.options import Rank
from ..records.attempts import AttemptSummary
from ..records.common import Page
from ..records.problems import Audit, ProblemDetail, ProblemSummary
from .bodies import AuditRequest, NamedProblem
from .context import Acting, Cursor, Limit, PathId, Wait
from .waiting import wait_until

router = APIRouter(prefix="/v1", tags=["problems"])


@router.post("/problems")
def add_problem(
    body: NamedProblem,
    gateway: Acting,
    claim_name: Annotated[bool, Query(description="False stores it for use by id, and leaves the name alone.")] = True,
) -> ProblemSummary:
    """Other contents under a known name make a new version. Old attempts keep theirs."""
    return gateway.add_problem(body.problem(), register=claim_name)


@router.get("/problems")
def list_problems(gateway: Acting, cursor: Cursor = None, limit: Limit = 1000) -> Page[ProblemSummary]:
    """The built-in problems and the newest version of each registered one, by name."""
    rest = [problem for problem in gateway.problems() if problem.name > (cursor or "")]
    return Page[ProblemSummary](items=rest[:limit], next=rest[limit - 1].name if len(rest) > limit else None)


@router.get("/problems/{id:path}")
def get_problem(id: PathId, gateway: Acting, include: Literal["files"] | None = None) -> ProblemDetail:
    """By id, name or `name@version`."""
    summary = gateway.problem_summary(id)
    problem = gateway.problem(summary.id, text_only=include is None)
    files = include and {path: base64.b64encode(content).decode() for path, content in problem.files.items()}
    return ProblemDetail(**dict(summary), entry=problem.entry, source=problem.source, files=files)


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
