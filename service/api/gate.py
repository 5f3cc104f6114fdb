"""What every request passes before its body is read: the token, its rate, and a cap on size."""

import time

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelloop.errors import Refused, Unavailable

from ..records.common import Caller
from .context import Server
from .errors import Respond
from .metrics import Metrics

MEGABYTE = 10**6
BODY_BYTES = 16 * MEGABYTE
UPLOAD_BYTES = 200_000 * MEGABYTE
"""For a body that goes to the disk as it arrives."""
LARGER_BODIES = {"/v1/batches": 64 * MEGABYTE, "/v1/problems": 1000 * MEGABYTE}
NEEDS_BEARER = ("/v1/", "/metrics", "/openapi.json")


class Gate:
    """Pages check their own token, since theirs may come in a cookie."""

    def __init__(self, app: ASGIApp, server: Server, metrics: Metrics, respond: Respond) -> None:
        self._app, self._server, self._metrics, self._respond = app, server, metrics, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.perf_counter()

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The route's pattern, and never the path, which may hold a token.
                route = getattr(scope.get("route"), "path", "none")
                self._metrics.count_request(route, message["status"], time.perf_counter() - began)
            await send(message)

        headers, limit = Headers(scope=scope), _body_limit(scope)
        try:
            scope.setdefault("state", {})["caller"] = await self._admit(scope, headers)
            if int(headers.get("content-length", 0)) > limit:
                raise _too_large(limit)
        except (Refused, Unavailable, HTTPException) as error:
            return await (await self._respond(Request(scope), error))(scope, receive, send_counted)
        await self._app(scope, _capped(receive, limit), send_counted)

    async def _admit(self, scope: Scope, headers: Headers) -> Caller | None:
        path, access = scope["path"], self._server.access
        if path.startswith("/kernelgym/"):
            token = path.split("/")[2]
        elif path.startswith(NEEDS_BEARER):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                message = "Send a token as `Authorization: Bearer TOKEN`. Commands read it from KERNELLOOP_TOKEN."
                raise Refused(message, "unauthorized", 401)
        else:
            return None
        token = token.strip()
        caller = access.recall(token) or await run_in_threadpool(access.authenticate, token)
        if caller is None:
            raise Refused("The token is unknown or has been revoked.", "unauthorized", 401)
        access.charge(caller)
        if scope["method"] not in ("GET", "HEAD") and not caller.may("submit"):
            raise Refused("This token may only read.", "forbidden", 403)
        return caller


def _body_limit(scope: Scope) -> int:
    is_upload = scope["path"] == "/problems" or (scope["method"] == "PUT" and scope["path"].startswith("/v1/blobs/"))
    return UPLOAD_BYTES if is_upload else LARGER_BODIES.get(scope["path"], BODY_BYTES)


def _capped(receive: Receive, limit: int) -> Receive:
    """For a body that is sent in chunks, with no length up front."""
    received = 0

    async def capped() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise _too_large(limit)
        return message

    return capped


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"The request is larger than {limit // MEGABYTE} MB.")
