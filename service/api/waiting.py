"""Long polls and event streams. A waiting request holds no thread and no database connection."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from kernelloop.errors import NotFound, Unavailable

from ..app.changes import POLL_SECONDS
from .context import MAX_WAIT_SECONDS, server_of

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

_EVENT = {"type": "object", "properties": {"event": {"enum": ["progress", "done"]}, "data": {"type": "string"}}}
EVENT_STREAM: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"text/event-stream": {"schema": _EVENT}}}},
}
_KEEP_ALIVE_SECONDS = 15.0


async def watch(request: Request, job_id: str, read: Callable[[], T], seconds: float) -> AsyncGenerator[T]:
    """What `read` returns: now, and whenever it may have changed, until the time is up or the client has left."""
    server, loop, changed = server_of(request), asyncio.get_running_loop(), asyncio.Event()
    deadline = time.monotonic() + seconds
    with server.service.changes.listening(job_id, lambda: loop.call_soon_threadsafe(changed.set)):
        while True:
            changed.clear()
            yield await run_in_threadpool(read)
            if (left := deadline - time.monotonic()) <= 0 or server.closing.is_set() or await request.is_disconnected():
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), min(left, POLL_SECONDS))


async def wait_until(
    request: Request, job_id: str, read: Callable[[], T], reached: Callable[[T], bool], seconds: float
) -> T:
    async with contextlib.aclosing(watch(request, job_id, read, min(seconds, MAX_WAIT_SECONDS))) as states:
        current = await anext(states)
        with contextlib.suppress(StopAsyncIteration):
            while not reached(current):
                current = await anext(states)
        return current


async def event_stream(request: Request, job_id: str, read: Callable[[], M]) -> StreamingResponse:
    """A `progress` event for each change, and then one `done`. Each carries the whole object."""
    await run_in_threadpool(read)  # An unknown id is an ordinary error, and not a stream.

    async def events() -> AsyncIterator[str]:
        last, sent_at = None, time.monotonic()
        with contextlib.suppress(Unavailable, NotFound):
            async with contextlib.aclosing(watch(request, job_id, read, math.inf)) as states:
                async for current in states:
                    done = dict(current)["state"] == "done"
                    if (data := current.model_dump_json()) != last:
                        yield f"event: {'done' if done else 'progress'}\ndata: {data}\n\n"
                    elif time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
                        yield ": waiting\n\n"
                    else:
                        continue
                    if done:
                        return
                    last, sent_at = data, time.monotonic()

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)
