"""Logging in and out."""

import re
from typing import Annotated

from fastapi import Form, Request, Response

from kernelloop.errors import Refused

from .. import visitors
from ..page_route import page_router, see
from ..rendering import render

router = page_router()


@router.get("/login")
def follow_link(request: Request, token: str = "", next: str = "/") -> Response:
    """The redirect takes the token out of the address bar."""
    return _log_in(request, token, next) if token else render(request, "login.html", complaint=None, next=next)


@router.post("/login")
def log_in(request: Request, token: Annotated[str, Form()], next: Annotated[str, Form()] = "/") -> Response:
    visitors.refuse_other_sites(request)
    return _log_in(request, token, next)


@router.post("/logout")
def log_out(request: Request, _: visitors.Posted) -> Response:
    visitors.forget(request, response := see("/login"))
    return response


def _log_in(request: Request, token: str, wanted: str) -> Response:
    try:
        visitors.authenticate(request, token)
    except Refused as error:
        return render(request, "login.html", error.status, complaint=str(error), next=wanted)
    is_ours = re.fullmatch(r"/[a-z][!-~]*", wanted) is not None
    visitors.remember(request, response := see(wanted if is_ours else "/"), token)
    return response
