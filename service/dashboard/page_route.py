"""What all pages share: their security headers, and errors that are pages too."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from kernelloop.errors import InvalidCandidate, KernelloopError

from ..api.errors import ErrorReply, error_response
from .rendering import render

FAULTS = (KernelloopError, ValidationError, RequestValidationError, HTTPException)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def handle_page(request: Request) -> Response:
            try:
                response = await handle(request)
            except FAULTS as error:
                response = _error_page(request, *explain(error))
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return handle_page


def page_router() -> APIRouter:
    return APIRouter(route_class=PageRoute, include_in_schema=False)


def see(path: str) -> RedirectResponse:
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def explain(error: Exception) -> tuple[int, str]:
    """The status and the message that the API would give."""
    if isinstance(error, InvalidCandidate):
        return 400, str(error)
    if isinstance(error, ValidationError):
        faults = error.errors()[:5]
        return 422, " ".join(f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}." for each in faults)
    reply = error_response(error)
    return reply.status_code, ErrorReply.model_validate_json(bytes(reply.body)).error.message


def _error_page(request: Request, status: int, message: str) -> Response:
    if status != HTTPStatus.UNAUTHORIZED:
        return render(request, "error.html", status, heading=HTTPStatus(status).phrase.capitalize(), message=message)
    wanted = f"{request.url.path}?{request.url.query}".removesuffix("?") if request.method == "GET" else "/"
    response = render(request, "login.html", status, complaint=message, next=wanted)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
