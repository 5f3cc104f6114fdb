"""HTTP for the client: finding the server, sending again after a passing failure, and typed replies and errors."""

import json
import random
import time
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import VERSION, BaseModel, ValidationError

from kernelloop import settings
from kernelloop.errors import NotFound, Refused, Unavailable

from ...problems.blobs import Blob
from ..discovery import running_server

M = TypeVar("M", bound=BaseModel)

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LENIENT: dict[str, Any] = {"extra": "ignore"} if int(VERSION.split(".")[1]) >= 12 else {}
"""A newer server may know options that this client does not."""
_LASTING = ("disk_full", "device_sick", "internal_error")


def segment(text: str) -> str:
    """`text` as one part of a path."""
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%20"


class Transport:
    def __init__(self, url: str | None, token: str | None, patience: float) -> None:
        url = url or settings.server_url()
        local = running_server()
        if not url and local is None:
            raise Refused("No server was named, and none runs here. Set KERNELLOOP_URL.", "no_server")
        address = _parse(url or (local.url if local else ""))
        self.url = str(address).rstrip("/")
        self._token = token or (settings.token() if url else None)
        if self._token and not (self._token.isascii() and self._token.strip().isprintable()):
            raise Refused("The token holds characters that no token has.", "bad_token")
        self._address = address
        self._patience = patience
        self._reached = self._had_local_token = False
        self._client = httpx.Client(
            base_url=self.url,
            timeout=httpx.Timeout(120, connect=10),
            limits=httpx.Limits(max_connections=None),
            # Loading certificates is slow, and plain HTTP has no use for them: redirects are not followed.
            verify=address.scheme == "https",
            trust_env=address.host not in _LOOPBACK,
        )

    def get(self, reply: type[M], path: str, **query: Any) -> M:
        return self._call(reply, "GET", path, None, None, query)

    def post(self, reply: type[M], path: str, body: object = None, *, key: str | None = None, **query: Any) -> M:
        return self._call(reply, "POST", path, None if body is None else json.dumps(body), key, query)

    def put(self, reply: type[M], path: str, blob: Blob) -> M:
        return self._call(reply, "PUT", path, blob, None, {})

    def delete(self, reply: type[M], path: str, **query: Any) -> M:
        return self._call(reply, "DELETE", path, None, None, query)

    def download(self, path: str) -> Iterator[bytes]:
        try:
            with self._client.stream("GET", path, headers=self._authorization()) as response:
                if not response.is_success:
                    response.read()
                    raise self._error(response)
                yield from response.iter_bytes()
        except httpx.TransportError as error:
            raise self._unreachable(error) from None

    def close(self) -> None:
        self._client.close()

    def _call(
        self, reply: type[M], method: str, path: str, body: str | Blob | None, key: str | None, query: dict[str, Any]
    ) -> M:
        query = {name: value for name, value in query.items() if value is not None}
        deadline, pause = None, 0.1
        while True:
            try:
                response = self._send(method, path, body, key, query)
                return reply.model_validate_json(response.content, **_LENIENT)
            except ValidationError:
                raise Unavailable(f"{self.url} does not answer like this version of kernelloop.", "bad_reply") from None
            except (Refused, Unavailable) as error:
                deadline = deadline or time.monotonic() + self._patience
                wait = (isinstance(error, Refused) and error.retry_after) or pause * random.uniform(0.5, 1.5)
                if not self._may_pass(error) or time.monotonic() + wait > deadline:
                    raise
            time.sleep(wait)
            pause = min(2 * pause, 2.0)

    def _may_pass(self, error: Refused | Unavailable) -> bool:
        """A server that has never answered is more likely a wrong address than one that is restarting."""
        return error.status == 429 if isinstance(error, Refused) else self._reached and error.code not in _LASTING

    def _send(
        self, method: str, path: str, body: str | Blob | None, key: str | None, query: dict[str, Any]
    ) -> httpx.Response:
        kind = "application/octet-stream" if isinstance(body, Blob) else "application/json"
        headers = {"Content-Type": kind} | self._authorization() | ({"Idempotency-Key": quote(key)} if key else {})
        content = body.chunks() if isinstance(body, Blob) else body
        try:
            response = self._client.request(method, path, content=content, params=query, headers=headers)
        except httpx.TransportError as error:
            raise self._unreachable(error) from None
        self._reached = True
        if not response.is_success:
            raise self._error(response)
        return response

    def _authorization(self) -> dict[str, str]:
        token = self._token or self._local_token()
        return {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def _unreachable(self, error: httpx.TransportError) -> Unavailable:
        return Unavailable(f"Cannot reach {self.url}: {error or type(error).__name__}", "unreachable")

    def _local_token(self) -> str | None:
        """Read each time, since it changes when that server restarts. It goes to no other server."""
        if (local := running_server()) is None:
            if self._had_local_token:
                raise Unavailable(f"The server at {self.url} has stopped.", "unreachable")
            return None
        own, asked = httpx.URL(local.url), self._address
        same_host = own.host == asked.host or (own.host, asked.host) == ("127.0.0.1", "localhost")
        self._had_local_token = same_host and own.port == asked.port
        return local.token if self._had_local_token else None

    def _error(self, response: httpx.Response) -> Refused | Unavailable:
        status = response.status_code
        try:
            error = response.json()["error"]
            code, message = str(error["code"]), str(error["message"])
        except (ValueError, KeyError, TypeError):
            message = f"{self.url} answered {status} {response.reason_phrase}. Is that the address of the server?"
            return Unavailable(message, "unreachable") if status >= 500 else Refused(message, "bad_reply", status)
        if status >= 500:
            return Unavailable(message, code)
        retry_after = response.headers.get("Retry-After", "")
        refusal = Refused(message, code, status, int(retry_after) if retry_after.isdecimal() else None)
        return NotFound(message, code) if status == 404 else refusal


def _parse(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        address = None
    if address is None or address.scheme not in ("http", "https") or not address.host or address.query:
        raise Refused("The server's address should be like http://HOST:PORT, with no query.", "bad_url")
    return address
