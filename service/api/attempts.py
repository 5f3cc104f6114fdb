"""Routes for attempts and batches."""

import logging
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field

from kernelloop.record import Line

from ...sandbox.options import Stage
from ..records.attempts import Attempt, AttemptFilter, AttemptSummary, Batch
from ..records.common import Page
from .bodies import AttemptRequest, BatchRequest
from .context import Acting, IdempotencyKey, PathId, Wait
from .waiting import EVENT_STREAM, event_stream, wait_until

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1", tags=["attempts"])


class AttemptQuery(AttemptFilter):
    cursor: Line | None = None
    """The `next` of the page before."""
    limit: int = Field(default=50, ge=1, le=1000)


@router.post("/attempts", status_code=202)
async def submit_attempt(
    body: AttemptRequest, request: Request, gateway: Acting, idempotency_key: IdempotencyKey = None
) -> AttemptSummary:
    """The reply comes once the attempt is on disk. From then on it gets exactly one verdict."""
    if isinstance(body.problem, str):
        submission = body.submission(gateway)
    else:
        submission = await run_in_threadpool(body.submission, gateway)
    attempt = await request.app.state.intake.submit(gateway.caller, submission, idempotency_key)
    log.info("attempt=%s accepted from %s", attempt.id, gateway.caller.name)
    return attempt


@router.get("/attempts")
def list_attempts(query: Annotated[AttemptQuery, Query()], gateway: Acting) -> Page[AttemptSummary]:
    """Newest first."""
    return gateway.attempts(query, cursor=query.cursor, limit=query.limit)


@router.get("/attempts/{id}")
async def get_attempt(
    id: PathId,
    request: Request,
    gateway: Acting,
    wait: Wait = 0,
    include: Literal["source"] | None = None,
    stage: Annotated[
        Stage | Literal["none"] | None, Query(description="Also stop waiting once the stage is another than this.")
    ] = None,
) -> Attempt:
    def reached(attempt: AttemptSummary) -> bool:
        return attempt.state == "done" or stage not in (None, attempt.stage or "none")

    if wait:
        await wait_until(request, id, lambda: gateway.summary(id), reached, wait)
    return await run_in_threadpool(gateway.get, id, source=include == "source")


@router.get("/attempts/{id}/events", **EVENT_STREAM)
async def follow_attempt(id: PathId, request: Request, gateway: Acting) -> StreamingResponse:
    """Server-sent events: `progress` for each change, then `done`. The data is the attempt."""
    return await event_stream(request, id, lambda: gateway.get(id))


@router.post("/attempts/{id}/cancel")
def cancel_attempt(id: PathId, gateway: Acting) -> Attempt:
    """It ends as `infra_error`, with the code `cancelled`. One that is done keeps its verdict."""
    return gateway.cancel(id)


@router.post("/attempts/{id}/verify", status_code=202)
def verify_attempt(id: PathId, gateway: Acting, idempotency_key: IdempotencyKey = None) -> AttemptSummary:
    """Queue a new attempt that measures this one again. Whether it held shows in this one's `verifications`."""
    return gateway.verify(id, idempotency_key)


@router.post("/batches", status_code=202)
def submit_batch(body: BatchRequest, gateway: Acting, idempotency_key: IdempotencyKey = None) -> Batch:
    """All of the attempts are stored, or none."""
    batch = gateway.submit_batch([each.submission(gateway) for each in body.attempts], key=idempotency_key)
    log.info("batch=%s of %d accepted from %s", batch.id, len(batch.attempts), gateway.caller.name)
    return batch


@router.get("/batches/{id}")
async def get_batch(id: PathId, request: Request, gateway: Acting, wait: Wait = 0) -> Batch:
    if wait:
        await wait_until(request, id, lambda: gateway.unfinished_in_batch(id), lambda last: last is None, wait)
    return await run_in_threadpool(gateway.batch, id)


@router.get("/batches/{id}/events", **EVENT_STREAM)
async def follow_batch(id: PathId, request: Request, gateway: Acting) -> StreamingResponse:
    """Server-sent events: `progress` for each change, then `done`. The data is the batch."""
    return await event_stream(request, id, lambda: gateway.batch(id))


@router.post("/batches/{id}/cancel")
def cancel_batch(id: PathId, gateway: Acting) -> Batch:
    """Cancel each of its attempts that has no verdict yet."""
    return gateway.cancel_batch(id)
