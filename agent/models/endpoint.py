"""A streamed request to a model's HTTP API, with the one layer of retries."""

import asyncio
import json
import random
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any, ClassVar

import httpx

from ..settings import RunSettings
from .base import MOST_REPLY_BYTES, LanguageModel, ModelError, Prompt, Try, storable
from .faults import fault_in_body, fault_in_response

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
TRIES_AT_FIRST, TRIES_ONCE_WORKING = 5, 10
"""A wrong address should fail in seconds. A run that has been working should outlast an outage of two minutes."""


class Endpoint(LanguageModel):
    default_url: ClassVar[str]
    route: ClassVar[str]

    def __init__(self, settings: RunSettings, base_url: str, key: str, note: Callable[[str], None]) -> None:
        super().__init__(settings.reply_seconds)
        self.settings = settings
        self.name = (settings.model or "").partition("/")[2]
        base = httpx.URL(base_url)
        self.url = base.copy_with(path=base.path.rstrip("/") + self.route)
        self.key = key
        self._note = note
        self._has_worked = False

    @abstractmethod
    def headers(self) -> dict[str, str]: ...

    @abstractmethod
    def body(self, prompt: Prompt, most_tokens: int) -> dict[str, Any]: ...

    @abstractmethod
    def take(self, event: dict[str, Any], into: Try) -> None:
        """Add one event of a stream, or a whole reply from a server that does not stream."""

    async def _ask(self, prompt: Prompt, most_tokens: int, tries: list[Try]) -> None:
        async with httpx.AsyncClient(timeout=httpx.Timeout(600, connect=10)) as client:
            while True:
                tries.append(Try())
                try:
                    await self._request(client, self.body(prompt, most_tokens), tries[-1])
                    self._has_worked = True
                    return
                except ModelError as error:
                    await self._pause_before_retry(error, len(tries))
                    if (self.settings.tokens or self.settings.dollars) and any(tries[-1].usage(prompt)):
                        raise  # This try was billed. The proposer records that, and asks again if the budget allows.

    async def _pause_before_retry(self, error: ModelError, count: int) -> None:
        if error.fault != "transient":
            raise error
        if count >= (TRIES_ONCE_WORKING if self._has_worked else TRIES_AT_FIRST):
            raise ModelError("unavailable", f"{error} It was tried {count} times.")
        pause = error.retry_after
        if pause is None:
            pause = min(FIRST_PAUSE * 2 ** (count - 1), LONGEST_PAUSE) * random.uniform(0.75, 1)
        elif pause > self.settings.reply_seconds:
            raise ModelError("unavailable", f"{error} It asks for a wait of {pause:.0f} s, which is past the deadline.")
        self._note(storable(f"{error} Trying again in {pause:.1f} s."))
        await asyncio.sleep(pause)

    async def _request(self, client: httpx.AsyncClient, body: dict[str, Any], into: Try) -> None:
        try:
            async with client.stream("POST", self.url, json=body, headers=self.headers()) as response:
                if not response.is_success:
                    raise fault_in_response(response, b"".join([line async for line in _lines(response)]))
                async for payload in _payloads(response):
                    if payload.strip() == b"[DONE]":
                        into.complete = True
                        break
                    self._take_payload(payload, into)
        except httpx.HTTPError as error:
            if not into.complete:  # What can still be missing is the count of tokens.
                address = self.url.netloc.decode()
                message = f"The connection to {address} failed ({type(error).__name__}: {str(error) or 'no detail'})."
                raise ModelError("transient", message) from None
        if not into.complete:
            raise ModelError("transient", "The model's reply broke off.")

    def _take_payload(self, payload: bytes, into: Try) -> None:
        try:
            event = json.loads(payload)
            if event.get("error"):
                raise fault_in_body(event)
            self.take(event, into)
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            sample = storable(payload.decode(errors="replace"))[:120]
            raise ModelError("transient", f"The endpoint sent what this API does not define: {sample!r}.") from None


def text_of(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError(value)
    return value or ""


def count_of(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 10**9 else None


async def _payloads(response: httpx.Response) -> AsyncIterator[bytes]:
    """The data of each server-sent event, or the whole body if it is not a stream."""
    is_stream = "text/event-stream" in response.headers.get("content-type", "")
    data: list[bytes] = []
    other: list[bytes] = []
    async for line in _lines(response):
        if line.startswith(b"data:"):
            is_stream = True
            data.append(line[5:])
        elif line:
            other.append(line)
        elif data:
            if (payload := b"\n".join(data)).strip():
                yield payload
            data = []
    if data or not is_stream:
        yield b"\n".join(data or other)


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own lines also end at characters such as U+2028, which JSON may hold."""
    pending = b""
    async for chunk in response.aiter_bytes():
        if response.num_bytes_downloaded > MOST_REPLY_BYTES:
            raise ModelError("unavailable", f"The endpoint sent more than {MOST_REPLY_BYTES // 10**6} MB.")
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            yield line.rstrip(b"\r")
    yield pending
