"""A streamed request through a maker's SDK, with the one layer of retries. The SDKs' own are off."""

import asyncio
import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from ..settings import RunSettings
from .adapting import RequestBody, limits_in, refused_field, without_fields
from .base import LanguageModel, ModelError, Prompt, Try, storable
from .faults import fault_in_body, fault_in_response

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0
TRIES_AT_FIRST, TRIES_ONCE_WORKING = 5, 10
"""A wrong address should fail in seconds. A run that has been working should outlast an outage of two minutes."""
MOST_REPLY_BYTES = 256_000_000
"""On the wire, where a stream spends some hundred bytes on each token."""
NO_REPLY = "(No whole reply came.)"
"""Stands in a conversation for one that was empty or cut off."""


@dataclass(frozen=True)
class Address:
    base_url: str
    key: str


class Api(ABC):
    """How requests are written and replies are read. Events are read raw: the SDKs' helpers drop or refuse some."""

    name: ClassVar[str]

    def __init__(self, settings: RunSettings, address: Address) -> None:
        self.settings, self.address = settings, address
        self.model = (settings.model or "").partition("/")[2]

    @abstractmethod
    def sdk(self) -> Any:
        """Its package, imported only now: that takes a second."""

    @abstractmethod
    def client(self, **options: Any) -> Any: ...

    @abstractmethod
    def body(self, prompt: Prompt, most_tokens: int) -> RequestBody: ...

    @abstractmethod
    async def send(self, client: Any, body: RequestBody) -> Any:
        """Returns the SDK's stream."""

    @abstractmethod
    def reader(self, into: Try) -> Callable[[dict[str, Any]], None]:
        """Takes each event of a stream, or a whole reply from a server that does not stream."""

    def mended(self, error: ModelError) -> "Api | None":
        """Another API to use instead, where the error itself names one."""
        return None


class Endpoint(LanguageModel):
    def __init__(self, api: Api, note: Callable[[str], None]) -> None:
        settings = api.settings
        super().__init__(settings.reply_seconds, on_budget=bool(settings.tokens or settings.dollars))
        self._api = api
        self._note = note
        self._has_worked = False
        self._left_out: frozenset[str] = frozenset()

    @property
    def api(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return f"{self._api.name} {self._api.model}"

    async def _ask(self, prompt: Prompt, most_tokens: int, tries: list[Try]) -> None:
        failures = 0
        while True:
            api, cap = self._api, self.limits.cap_for(prompt, most_tokens)
            body = without_fields(api.body(prompt, cap), self._left_out)
            tries.append(Try(cap=cap))
            try:
                await self._request(api, body, tries[-1])
                self._has_worked = True
                return
            except ModelError as error:
                if not tries[-1].accepted and self._adapt(error, api, prompt, body, cap):
                    continue
                if error.fault == "no_tools" and not prompt.tools:
                    error.fault = "refused"
                failures += 1
                await self._pause_before_retry(error, failures)
                if self._on_budget and tries[-1].accepted:
                    raise  # This try was billed. The proposer records that, and asks again if the budget allows.

    def _adapt(self, error: ModelError, api: Api, prompt: Prompt, body: RequestBody, cap: int) -> bool:
        """Changes this request and all later ones as the error asks.

        No change is undone, so the retries come to an end.
        """
        if error.fault == "too_long":
            named = limits_in(error.said)
            if named and (limits := self.limits.tightened(named)) != self.limits:
                self.limits = limits
                what = f"{named.reply:,} tokens in a reply" if named.reply else f"{named.request:,} tokens in a request"
                self._note(f"The endpoint takes at most {what}, so requests keep to that.")
            return self.limits.cap_for(prompt, cap) < cap
        if (other := api.mended(error)) and (other.name == api.name or not prompt.earlier):
            self._api = other
            return True
        if error.fault == "transient" or not (field := refused_field(error.said, body)):
            return False
        if field not in self._left_out:
            self._left_out |= {field}
            self._note(storable(f"The endpoint refuses the field `{field[:80]}`, so it is left out."))
        return True

    async def _pause_before_retry(self, error: ModelError, count: int) -> None:
        if error.fault != "transient":
            raise error
        if count >= (TRIES_ONCE_WORKING if self._has_worked else TRIES_AT_FIRST):
            raise ModelError("unavailable", f"{error} It was tried {count} times.")
        pause = error.retry_after
        if pause is None:
            pause = min(FIRST_PAUSE * 2 ** (count - 1), LONGEST_PAUSE) * random.uniform(0.75, 1)
        elif pause > self._deadline_seconds:
            raise ModelError("unavailable", f"{error} It asks for a wait of {pause:.0f} s, which is past the deadline.")
        self._note(storable(f"{error} Trying again in {pause:.1f} s."))
        await asyncio.sleep(pause)

    async def _request(self, api: Api, body: RequestBody, into: Try) -> None:
        import httpx2

        sdk = api.sdk()
        # A model may think in silence for as long as the deadline allows.
        timeout = httpx2.Timeout(self._deadline_seconds + 1, connect=10)
        try:
            # Local servers need no key, but the SDKs do.
            async with api.client(api_key=api.address.key or "none", max_retries=0, timeout=timeout) as client:
                stream = await api.send(client, body)
                into.accepted = True
                await _read(stream, api.reader(into))
        except ModelError as error:
            raise _reported(error, into) from None
        except sdk.APIStatusError as error:
            if into.accepted:
                raise _reported(fault_in_body(error.body), into) from None
            raise fault_in_response(error.status_code, error.response.headers, error.response.text) from None
        except (sdk.APIConnectionError, httpx2.HTTPError) as error:
            if not into.complete:  # What can still be missing is the count of tokens.
                cause = error.__cause__ or error
                address = httpx2.URL(api.address.base_url).netloc.decode()
                message = f"The connection to {address} failed ({type(cause).__name__}: {str(cause) or 'no detail'})."
                raise ModelError("transient", message) from None
        except sdk.APIError as error:
            raise _reported(fault_in_body({"error": error.body or error.message}), into) from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            raise ModelError(
                "transient", f"The endpoint sent what this API does not define ({error!r:.120})."
            ) from None
        if into.refusal is not None:
            raise ModelError("refused", f"The model refused the request. {into.refusal}".strip())
        if not into.complete:
            raise ModelError("transient", "The model's reply broke off.")


def _reported(error: ModelError, into: Try) -> ModelError:
    """Marks a request as free if the server reported an error before any output, as if that had come in place of the
    200.
    """
    if error.said and not into.has_output and not any(into.reported or ()):
        into.accepted = False
    return error


async def _read(stream: Any, take: Callable[[dict[str, Any]], None]) -> None:
    async with stream:
        if "json" in stream.response.headers.get("content-type", ""):
            await stream.response.aread()
            if (whole := stream.response.json()).get("error"):
                raise fault_in_body(whole)
            return take(whole)
        async for event in stream:
            if stream.response.num_bytes_downloaded > MOST_REPLY_BYTES:
                raise ModelError("unavailable", f"The endpoint sent more than {MOST_REPLY_BYTES // 10**6} MB.")
            take(event.to_dict(warnings=False))


def text_of(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError(value)
    return value or ""


def count_of(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 10**9 else 0


def arguments_object(arguments: str) -> dict[str, Any]:
    """A tool call's arguments as an object. Servers refuse a conversation in which they are anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments or "{}"), dict):
            return parsed
    return {"invalid_json": arguments}
