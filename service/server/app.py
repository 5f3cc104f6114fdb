"""The web application: the API, its description, and the dashboard."""

import importlib.metadata
from collections.abc import Callable
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from kernelloop.errors import Unavailable
from kernelloop.record import Record

from ..api import attempts, blobs, kernelgym, problems, runs, workloads
from ..api.context import Acting, Server, server_of
from ..api.errors import ErrorReply, error_response, handle_errors
from ..api.gate import NEEDS_BEARER, Gate
from ..api.grouping import GroupedIntake
from ..api.metrics import Metrics
from ..dashboard import routes as dashboard
from ..dashboard.page_route import error_page
from ..records.common import Caller, DeviceState, Page, QueueState

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "The request is at fault. A 429 says when to retry."},
    "5XX": {"model": ErrorReply, "description": "The server is at fault, and nothing was half done."},
}

state = APIRouter(tags=["server"])


class Health(Record):
    status: Literal["ok"] = "ok"


def create_app(server: Server, worker_restarts: Callable[[], int] = lambda: 0) -> FastAPI:
    app = FastAPI(
        title="kernelloop",
        version=importlib.metadata.version("kernelloop"),
        summary="Submit kernels, and get verdicts that can be trusted.",
        docs_url=None,  # Both viewers load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.server, app.state.metrics = server, Metrics(server.service, worker_restarts)
    app.state.intake = GroupedIntake(server.service)
    for router in (
        attempts.router,
        problems.router,
        blobs.router,
        runs.router,
        runs.driving,
        workloads.router,
        state,
        kernelgym.router,
    ):
        app.include_router(router, responses=_ERRORS)
    app.include_router(dashboard.router)
    _describe_security(app)
    handle_errors(app, _respond_to_error)
    app.add_middleware(Gate, server=server, metrics=app.state.metrics, respond=_respond_to_error)
    return app


async def _respond_to_error(request: Request, error: Exception) -> Response:
    """A browser gets a page, unless it has called the API."""
    is_api = request.scope["path"].startswith((*NEEDS_BEARER, "/kernelgym/", "/health"))
    if is_api or "text/html" not in request.headers.get("accept", ""):
        return error_response(error)
    return await run_in_threadpool(error_page, request, error)


@state.get("/health")
def health(request: Request) -> Health:
    """Needs no token. 503 while the database is away or the server is draining."""
    server = server_of(request)
    if server.draining.is_set():
        raise Unavailable("The server is finishing its work, and will then stop.", "draining")
    try:
        server.service.database.revision()
    except Unavailable as error:
        raise Unavailable("The database does not answer.", error.code) from None
    return Health()


@state.get("/v1/devices")
def list_devices(gateway: Acting) -> Page[DeviceState]:
    return Page[DeviceState](items=gateway.devices())


@state.get("/v1/queue")
def get_queue(gateway: Acting) -> QueueState:
    return gateway.queue_state()


@state.get("/v1/whoami")
def get_caller(gateway: Acting) -> Caller:
    return gateway.whoami()


@state.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """In Prometheus's text format."""
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _describe_security(app: FastAPI) -> None:
    """`Gate` checks tokens before any route is reached, so the routes do not declare them."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        description = generate()
        description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        for path, operations in description["paths"].items():
            for operation in operations.values():
                operation["security"] = [{"token": []}] if path.startswith(NEEDS_BEARER) else []
                for status in ("4XX", "5XX"):  # Errors are JSON even where the reply is not.
                    schema = {"$ref": "#/components/schemas/ErrorReply"}
                    operation["responses"][status]["content"] = {"application/json": {"schema": schema}}
        return description

    app.openapi = openapi
