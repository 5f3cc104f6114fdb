"""Reads an API's error: whether trying again can help, and what to tell the user."""

import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .adapting import limits_in
from .base import Fault, ModelError, storable

_BILLING = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_error|credit balance is too low"
    r"|_(spend|usage)_limit_(exceeded|reached)"
)
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|request.too.large"
    r"|max_(completion_)?tokens.{0,40}(too large|maximum allowed)|exceed.{0,40}context (size|limit|window)",
    re.IGNORECASE,
)
_NO_TOOLS = re.compile(
    r"enable-auto-tool-choice|--jinja|support (tool|function)|\b(tool|function)[ _a-z]{0,40}(not|n't) (yet )?support"
    r"|(unknown|unrecognized|unsupported|unexpected|extra)[^.]{0,40}\btools\b",
    re.IGNORECASE,
)
_LASTING = re.compile(
    r"invalid_request_error|authentication_error|permission_error|not_found_error|invalid_api_key|_policy|invalid_prompt"
)
_SPAN = r"(\d{1,9}(?:\.\d+)?) ?(ms|milli|h|m|s)[a-z]*"
_WAIT = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_SPAN} ?){{1,3}})", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_MOST_READ = 4000
_ADVICE = {401: "Check the key.", 403: "Check the key.", 404: "Check the model's name, and that the URL ends in /v1."}


def fault_in_response(status: int, headers: Mapping[str, str], text: str) -> ModelError:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = text
    return _fault(content, status, headers)


def fault_in_body(event: Any) -> ModelError:
    """An error that came with the status 200. Its code may be the status that it stands for."""
    error = event.get("error") if isinstance(event, dict) else None
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return _fault(event, int(code) if re.fullmatch(r"[45]\d\d", code) else None, {})


def _fault(content: Any, status: int | None, headers: Mapping[str, str]) -> ModelError:
    whole = json.dumps(content)
    said = " ".join(_texts(content))[:_MOST_READ]
    retry_after = _retry_after(headers, said)
    transient = status in (402, 408, 409, 429) or status >= 500 if status else not _LASTING.search(whole)
    fault: Fault = "transient" if transient else "refused"
    advice = _ADVICE.get(status or 0, "")
    if _BILLING.search(whole) or (status == 402 and retry_after is None):
        fault, advice = "refused", "This is a billing error, which trying again does not clear."
    elif status == 413 or _TOO_LONG.search(whole) or (status != 429 and limits_in(said)):
        fault = "too_long"
    elif status in (400, 404, 422, 500, 501) and _NO_TOOLS.search(whole):
        fault = "no_tools"
    elif (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        fault = "transient" if should_retry == "true" else "refused"
    request = headers.get("request-id") or headers.get("x-request-id")
    opening = f"The endpoint answered {status or 'with an error'}" + (f" to request {request[:80]}" if request else "")
    return ModelError(fault, f"{opening}: {_message(content).rstrip('.')}. {advice}".strip(), retry_after, said)


def _texts(content: Any, depth: int = 8) -> Iterator[str]:
    """The strings in an error's body, with the field at fault first.

    It skips `input`: our own request, which some servers quote.
    """
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict) and depth:
        for name in sorted(content.keys() - {"input"}, key=lambda name: (name != "param", name)):
            yield from _texts(content[name], depth - 1)
    elif isinstance(content, list) and depth:
        for item in content:
            yield from _texts(item, depth - 1)


def _message(content: Any) -> str:
    while isinstance(content, dict) and (inner := content.get("error") or content.get("message")):
        content = inner
    return " ".join(storable(str(content)).split())[:400] or "no reason was given"


def _retry_after(headers: Mapping[str, str], said: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    # An error inside a stream has no headers.
    if asked := _WAIT.search(said):
        return sum(float(count) * _SECONDS[unit.lower()] for count, unit in re.findall(_SPAN, asked[1], re.IGNORECASE))
    return None
