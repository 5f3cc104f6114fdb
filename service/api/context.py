"""What a route or a page can reach, and the parameters that routes share."""

import threading
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Header, Path, Query, Request

from kernelloop.record import LINE

from ..app.access import Access
from ..app.core import Service
from ..app.direct import DirectGateway
from ..app.hosting import RunHost
from ..records.common import Caller

MAX_WAIT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    service: Service
    access: Access
    host: RunHost
    draining: threading.Event = field(default_factory=threading.Event)
    closing: threading.Event = field(default_factory=threading.Event)
    """Set when the server is about to exit: waits and streams return what they have."""

    def gateway(self, caller: Caller) -> DirectGateway:
        return DirectGateway(self.service, caller)


def server_of(request: Request) -> Server:
    return request.app.state.server


async def _gateway(request: Request) -> DirectGateway:
    """`Gate` has let the request in, and left its caller."""
    return server_of(request).gateway(request.state.caller)


Acting = Annotated[DirectGateway, Depends(_gateway)]
PathId = Annotated[str, Path(max_length=200, pattern=LINE)]
Wait = Annotated[
    float,
    Query(
        ge=0,
        allow_inf_nan=False,
        description=f"Hold the reply for up to this many seconds ({MAX_WAIT_SECONDS} at most), until it is done.",
    ),
]
PathNumber = Annotated[int, Path(ge=1, lt=2**31)]
Cursor = Annotated[str | None, Query(max_length=200, pattern=LINE, description="The `next` of the page before.")]
DryRun = Annotated[bool, Query(description="Only count what would be deleted.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        max_length=600,
        pattern=r"^[ -~]+$",
        description="Sending the same request with the same key again returns the first reply's object.",
    ),
]
