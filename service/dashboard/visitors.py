"""Who is asking for a page, and whether a form really comes from one of our pages."""

import hmac
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import Depends, Request, Response
from starlette.datastructures import FormData

from kernelloop.errors import KernelloopError, Refused

from ...optimizer.records import Study
from ...problems.source.archives import MOST_MEMBERS
from ..api.context import server_of
from ..api.gate import BODY_BYTES
from ..app.core import require
from ..app.direct import DirectGateway
from ..records.attempts import AttemptSummary
from ..records.common import Caller
from ..records.runs import Run
from ..store import tokens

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

    def may_change(self, work: AttemptSummary | Run | Study) -> bool:
        return self.caller.may("submit" if work.submitter == self.caller.name else "admin")


def identify(request: Request) -> Visitor:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if by_cookie := scheme.lower() != "bearer":
        token = unquote(request.cookies.get(_cookie_name(request), ""))
    if not token.strip():
        raise Refused("You are not logged in. Log in to see this page.", "unauthorized", 401)
    server = server_of(request)
    caller = authenticate(request, token, "Your login has ended: its token" if by_cookie else "That token")
    form_key = hmac.new(token.encode(errors="replace"), b"form", "sha256").hexdigest()
    request.state.visitor = visitor = Visitor(server.gateway(caller), form_key, by_cookie)
    return visitor


def identify_if_known(request: Request) -> Visitor | None:
    """For a page that anyone may see."""
    with suppress(KernelloopError):
        return getattr(request.state, "visitor", None) or identify(request)
    return None


def authenticate(request: Request, token: str, subject: str = "That token") -> Caller:
    access = server_of(request).access
    if (caller := access.authenticate(token.strip())) is None:
        with server_of(request).service.database.read() as connection:
            revoked = tokens.was_revoked(connection, token.strip())
        cause = "was revoked. Ask the server's owner for a new one" if revoked else "is not one of this server's"
        raise Refused(f"{subject} {cause}.", "unauthorized", 401)
    access.charge(caller)
    return caller


Visiting = Annotated[Visitor, Depends(identify)]


async def _posted(request: Request, visitor: Visiting) -> AsyncIterator[FormData]:
    refuse_other_sites(request)
    if not is_small(request):
        require(visitor.caller, "submit", "upload files")
    async with request.form(max_files=MOST_MEMBERS, max_fields=200, max_part_size=BODY_BYTES) as form:
        require_form_key(visitor, str(form.get("form_key")))
        yield form


Posted = Annotated[FormData, Depends(_posted)]


def is_small(request: Request) -> bool:
    """Whether its body may be read for anyone. The form that adds a problem takes checkpoints too."""
    return int(request.headers.get("content-length", BODY_BYTES + 1)) <= BODY_BYTES


def require_form_key(visitor: Visitor, sent: str) -> None:
    if visitor.by_cookie and not hmac.compare_digest(sent.encode(errors="replace"), visitor.form_key.encode()):
        raise Refused("This form is not from your current login. Reload its page.", "bad_form_key", 403)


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
