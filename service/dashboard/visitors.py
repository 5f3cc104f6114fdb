"""Who is asking for a page, and whether a form really comes from one of our pages."""

import hmac
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import Depends, Request, Response
from starlette.datastructures import FormData

from kernelloop.errors import Refused

from ..api.context import server_of
from ..api.gate import BODY_BYTES
from ..app.direct import DirectGateway
from ..records.attempts import AttemptSummary
from ..records.common import Caller
from ..records.runs import Run

_COOKIE_SECONDS = 30 * 86_400


@dataclass(frozen=True)
class Visitor:
    gateway: DirectGateway
    form_key: str
    """Every form carries it. Another site can make a browser send the cookie, but cannot know this."""
    by_cookie: bool

    @property
    def caller(self) -> Caller:
        return self.gateway.caller

    def may_change(self, work: AttemptSummary | Run) -> bool:
        return self.caller.may("submit" if work.submitter == self.caller.name else "admin")


def identify(request: Request) -> Visitor:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if by_cookie := scheme.lower() != "bearer":
        token = unquote(request.cookies.get(_cookie_name(request), ""))
    server = server_of(request)
    caller = authenticate(request, token)
    form_key = hmac.new(token.encode(errors="replace"), b"form", "sha256").hexdigest()
    request.state.visitor = visitor = Visitor(server.gateway(caller), form_key, by_cookie)
    return visitor


def authenticate(request: Request, token: str) -> Caller:
    access = server_of(request).access
    if not token.strip():
        raise Refused("", "unauthorized", 401)
    if (caller := access.authenticate(token.strip())) is None:
        raise Refused("That token is unknown or has been revoked.", "unauthorized", 401)
    access.charge(caller)
    return caller


Visiting = Annotated[Visitor, Depends(identify)]


async def _posted(request: Request, visitor: Visiting) -> AsyncIterator[FormData]:
    refuse_other_sites(request)
    async with request.form(max_files=1, max_fields=20, max_part_size=BODY_BYTES) as form:
        sent = str(form.get("form_key")).encode(errors="replace")
        if visitor.by_cookie and not hmac.compare_digest(sent, visitor.form_key.encode()):
            raise Refused("This form is not from your current login. Reload its page.", "bad_form_key", 403)
        yield form


Posted = Annotated[FormData, Depends(_posted)]


def refuse_other_sites(request: Request) -> None:
    # Browsers send the first header only over TLS and on loopback.
    if (site := request.headers.get("sec-fetch-site")) is not None:
        foreign = site not in ("same-origin", "none")
    else:
        origin = request.headers.get("origin")
        foreign = origin is not None and origin.partition("://")[2] != request.headers.get("host")
    if foreign:
        raise Refused("This form was sent from another site.", "other_site", 403)


def remember(request: Request, response: Response, token: str) -> None:
    secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    value = quote(token.strip(), safe="")
    response.set_cookie(_cookie_name(request), value, _COOKIE_SECONDS, secure=secure, httponly=True, samesite="lax")


def forget(request: Request, response: Response) -> None:
    response.delete_cookie(_cookie_name(request))


def _cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of a host, and each server has its own tokens."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"kernelloop_{port}" if port.isascii() and port.isdigit() else "kernelloop"
