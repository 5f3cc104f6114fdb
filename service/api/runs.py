"""Routes for runs of the loop: those that the server hosts, and the records of those that a client drives."""

from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from kernelloop.record import Line

from ...agent.ledger import Entry, Outcome, Proposal, Reservation
from ...sandbox.options import Options
from ..records.attempts import AttemptSummary
from ..records.common import Page
from ..records.runs import Pulse, Run
from .bodies import ReopenRequest, RunRequest
from .context import Acting, Cursor, IdempotencyKey, Limit, PathId, PathNumber, Wait, server_of
from .waiting import EVENT_STREAM, event_stream, wait_until

router = APIRouter(prefix="/v1/runs", tags=["runs"])
driving = APIRouter(prefix="/v1/runs/{id}", tags=["driving a run from a client"])


@router.post("", status_code=202)
def start_run(body: RunRequest, request: Request, gateway: Acting, idempotency_key: IdempotencyKey = None) -> Run:
    """A hosted run with a `model` spends the server's key, so it takes an admin."""
    problem, settings = body.problem_id(gateway), body.settings()
    if body.hosted:
        return server_of(request).host.start(gateway.caller, problem, settings, body.hardware, idempotency_key)
    return gateway.runs.create(problem, settings, body.hardware, key=idempotency_key)


@router.get("")
def list_runs(
    gateway: Acting,
    cursor: Cursor = None,
    limit: Limit = 50,
    problem_digest: Line | None = None,
    mine: bool = False,
    done: bool | None = None,
) -> Page[Run]:
    """Newest first."""
    return gateway.runs.page(cursor, limit, problem_digest=problem_digest, mine=mine, done=done)


@router.get("/{id}")
async def get_run(id: PathId, request: Request, gateway: Acting, wait: Wait = 0) -> Run:
    """Its attempts are at `/v1/attempts?run=ID`."""
    return await wait_until(request, id, lambda: gateway.runs.get(id), lambda run: run.state == "done", wait)


@router.get("/{id}/events", **EVENT_STREAM)
async def follow_run(id: PathId, request: Request, gateway: Acting) -> StreamingResponse:
    """Server-sent events: `progress` for each change, then `done`. The data is the run."""
    return await event_stream(request, id, lambda: gateway.runs.get(id))


@router.post("/{id}/stop")
def stop_run(id: PathId, gateway: Acting) -> Run:
    return gateway.runs.stop(id)


@router.post("/{id}/resume")
def resume_run(id: PathId, request: Request, gateway: Acting) -> Run:
    """Carry on in the server with a run that was stopped or has failed. With a `model`, that takes an admin."""
    return server_of(request).host.resume(gateway.caller, id)


@router.get("/{id}/proposals")
def list_proposals(
    id: PathId, gateway: Acting, cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0, limit: Limit = 100
) -> Page[Entry]:
    """In order, each with its prompt, reply, tokens, cost and verdict."""
    found = gateway.runs.entries(id, cursor, limit + 1)
    return Page[Entry](items=found[:limit], next=str(found[limit - 1].proposal.number) if found[limit:] else None)


@driving.post("/proposals")
def save_proposal(id: PathId, body: Proposal, gateway: Acting) -> Pulse:
    """Saving it again changes nothing. Another proposal with the same number is a 409."""
    gateway.runs.save(id, body)
    return Pulse(stop_requested=gateway.runs.heartbeat(id))


@driving.post("/reservations")
def reserve_request(id: PathId, body: Reservation, gateway: Acting) -> Pulse:
    """Before a request to a model. The proposal that carries its ticket clears it."""
    gateway.runs.reserve(id, body)
    return Pulse(stop_requested=gateway.runs.heartbeat(id))


@driving.post("/proposals/{number}/attempt", status_code=202)
def submit_proposal(id: PathId, number: PathNumber, body: Options, gateway: Acting) -> AttemptSummary:
    """Returns the proposal's attempt if it has one, unless that ended in `infra_error`."""
    return gateway.summary(gateway.runs.submit(id, number, body))


@driving.post("/heartbeat")
def show_run_alive(id: PathId, gateway: Acting) -> Pulse:
    return Pulse(stop_requested=gateway.runs.heartbeat(id))


@driving.post("/finish")
def finish_run(id: PathId, body: Outcome, gateway: Acting) -> Run:
    gateway.runs.finish(id, body)
    return gateway.runs.get(id)


@driving.post("/reopen")
def reopen_run(id: PathId, body: ReopenRequest, gateway: Acting) -> Run:
    """Clear its outcome, for the caller to drive it further."""
    return gateway.runs.reopen(id, body.settings)
