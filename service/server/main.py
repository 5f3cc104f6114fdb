"""`kernelloop serve`: puts the database, the worker and the web application together, and stops them in order."""

import contextlib
import ipaddress
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import uvicorn

from kernelloop.errors import Refused
from kernelloop.settings import token as chosen_token

from ...sandbox.isolation import layers
from ...sandbox.isolation.policy import model_folder
from ..api.context import Server
from ..app.access import REQUESTS_PER_SECOND, Access, owner_token
from ..app.changes import Changes
from ..app.core import MAX_QUEUE, Service
from ..app.hosting import RunHost
from ..discovery import advertise
from ..store.db.database import Database
from ..store.tokens import new_token
from .app import create_app
from .supervisor import Supervisor

log = logging.getLogger(__name__)

_SHORTEST_PUBLIC_TOKEN = 16


@dataclass(frozen=True)
class ServeSettings:
    host: str
    port: int
    slots: int | None = None
    ray: str | None = None
    max_queue: int = MAX_QUEUE
    rate: float = REQUESTS_PER_SECOND
    drain_seconds: float = 60.0
    shared_models: tuple[str, ...] = ()


def serve(settings: ServeSettings, on_ready: Callable[[str, str], None]) -> None:
    """Until a signal ends it. `on_ready` gets the URL and a token of the owner's."""
    token, local_token, changes = owner_token(), new_token(), Changes()
    if absent := [name for name in settings.shared_models if not os.path.isdir(model_folder(name))]:  # noqa: PTH112
        raise Refused(f"The model {absent[0]} is not on this machine. Get it with `hf download`.", "unknown_model")
    _allow_many_connections()
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(settings, token))
        database = stack.enter_context(contextlib.closing(Database()))
        worker = Supervisor(database, changes, settings.slots, settings.ray, settings.shared_models)
        stack.callback(worker.close)
        worker.start()
        service = Service(database, worker, changes, settings.max_queue)
        host = stack.enter_context(contextlib.closing(RunHost(service)))
        server = Server(service, Access(database, [token, local_token], settings.rate), host)
        web = _Web(server, worker, settings.drain_seconds)
        # uvicorn raises the signal again once it has stopped, which must not cut the clean-up short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, web.handle_exit)
        listener.listen(web.config.backlog)
        stack.enter_context(advertise(url := _url(listener), local_token))
        log.info("Serving at %s, with the database %s", url, database)
        # A token that the operator chose stays out of whatever collects the server's output.
        on_ready(url, local_token if chosen_token() else token)
        web.run([listener])


class _Web(uvicorn.Server):
    """SIGTERM drains: requests are answered while running attempts finish. Ctrl-C puts them back in the queue."""

    def __init__(self, server: Server, worker: Supervisor, drain_seconds: float) -> None:
        app = create_app(server, lambda: worker.restarts)
        # No access log: KernelGYM's paths and the login link hold tokens.
        options = {"log_config": None, "access_log": False, "server_header": False, "lifespan": "off", "ws": "none"}
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=5, timeout_keep_alive=75, **options))
        self._server, self._worker, self._drain_seconds = server, worker, drain_seconds
        self._drain_until: float | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and self._drain_until is None
        self._drain_until = time.monotonic() + (self._drain_seconds if patient else 0)

    async def on_tick(self, counter: int) -> bool:
        if self._drain_until is not None:
            if not self._server.draining.is_set():
                log.info("Stopping. Attempts that have no verdict stay in the queue.")
                self._server.draining.set()
                self._worker.drain()
            if self._worker.has_ended or time.monotonic() >= self._drain_until:
                self._server.closing.set()
                return True
        return await super().on_tick(counter)


def _allow_many_connections() -> None:
    """Each waiting client holds one, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _listen(settings: ServeSettings, token: str) -> socket.socket:
    """Bound, but not yet taking connections."""
    where = f"{settings.host} port {settings.port}"
    try:
        found = socket.getaddrinfo(settings.host or "0.0.0.0", settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])
        if settings.ray is None:
            layers.require_confined_files("a network")
        if not ipaddress.ip_address(address[0]).is_loopback:
            _check_fit_for_others(token)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise Refused(f"Cannot listen on {where}: {error}. Choose another --host or --port.", "cannot_listen") from None
    return listener


def _check_fit_for_others(token: str) -> None:
    if missing := layers.missing_base_layers():
        raise Refused(
            f"Other machines could send code that the sandbox cannot confine here: it lacks {' and '.join(missing)}. "
            "Serve on 127.0.0.1, or see `kernelloop doctor`.",
            "no_sandbox",
        )
    if len(token) < _SHORTEST_PUBLIC_TOKEN:
        message = f"Beyond loopback, KERNELLOOP_TOKEN must have {_SHORTEST_PUBLIC_TOKEN} characters or more."
        raise Refused(message, "weak_token")


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host) or host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
