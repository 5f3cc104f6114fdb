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
def follow_link(request: Request, token: str | None = None, next: str = "/", out: bool = False) -> Response:
    """The redirect takes the token out of the address bar."""
    if token is not None:
        return _log_in(request, token, next)
    is_known = visitors.identify_if_known(request) is not None
    return render(request, "login.html", next=next, logged_out=out and not is_known)


@router.post("/login")
def log_in(request: Request, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
    visitors.refuse_other_sites(request)
    return _log_in(request, token, next)


@router.post("/logout")
def log_out(request: Request, form_key: Annotated[str, Form()] = "") -> Response:
    """Works with a token that has been revoked too."""
    visitors.refuse_other_sites(request)
    if visitor := visitors.identify_if_known(request):
        visitors.require_form_key(visitor, form_key)
    visitors.forget(request, response := see("/login?out=1"))
    return response


def _log_in(request: Request, token: str, wanted: str) -> Response:
    try:
        if not token.strip():
            raise Refused("No token was given.", "unauthorized", 401)
        visitors.authenticate(request, token)
    except Refused as error:
        visitors.identify_if_known(request)
        return render(request, "login.html", error.status, complaint=str(error), next=wanted)
    is_ours = re.fullmatch(r"/[a-z][!-~]*", wanted) is not None
    visitors.remember(request, response := see(wanted if is_ours else "/"), token)
    return response
