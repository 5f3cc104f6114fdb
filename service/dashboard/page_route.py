"""What all pages share: their security headers, and errors that are pages too."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute

from ..api.gate import BODY_BYTES
from . import visitors
from .faults import FAULTS, explain
from .rendering import render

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
                return _secured(await handle(request))
            except FAULTS as error:
                return error_page(request, error, await _typed_source(request))

        return handle_page


def page_router() -> APIRouter:
    return APIRouter(route_class=PageRoute, include_in_schema=False)


def see(path: str) -> RedirectResponse:
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)


def error_page(request: Request, error: Exception, draft: str = "") -> Response:
    """`draft` is the source that a refused form held."""
    status, message = explain(error)
    address = urlsplit(str(request.url) if request.method == "GET" else request.headers.get("referer", "/"))
    back = f"{address.path}?{address.query}".removesuffix("?")
    if status == HTTPStatus.UNAUTHORIZED:
        response = render(request, "login.html", status, complaint=message, next=back, draft=draft)
        response.headers["WWW-Authenticate"] = "Bearer"
        return _secured(response)
    visitors.identify_if_known(request)
    heading = HTTPStatus(status).phrase.capitalize()
    return _secured(render(request, "error.html", status, heading=heading, message=message, draft=draft))


def _secured(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


async def _typed_source(request: Request) -> str:
    if not visitors.is_small(request):
        return ""
    with suppress(*FAULTS, RuntimeError):  # A body that was refused halfway cannot be read again.
        visitors.refuse_other_sites(request)
        async with request.form(max_part_size=BODY_BYTES) as form:
            return source if isinstance(source := form.get("source"), str) else ""
    return ""
