"""Reads an API's error: whether trying again can help, and what to tell the user."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from .base import Fault, ModelError, storable

_BILLING = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_error|credit balance is too low"
    r"|_(spend|usage)_limit_(exceeded|reached)"
)
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum context length|prompt is too long|request_too_large"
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
    retry_after = _retry_after(headers)
    transient = status in (402, 408, 409, 429) or status >= 500 if status else not _LASTING.search(whole)
    fault: Fault = "transient" if transient else "refused"
    advice = _ADVICE.get(status or 0, "")
    if _BILLING.search(whole) or (status == 402 and retry_after is None):
        fault, advice = "refused", "This is a billing error, which trying again does not clear."
    elif status == 413 or _TOO_LONG.search(whole):
        fault = "too_long"
    elif status in (400, 404, 422, 500, 501) and _NO_TOOLS.search(whole):
        fault = "no_tools"
    elif (should_retry := headers.get("x-should-retry")) in ("true", "false"):
        fault = "transient" if should_retry == "true" else "refused"
    request = headers.get("request-id") or headers.get("x-request-id")
    opening = f"The endpoint answered {status or 'with an error'}" + (f" to request {request[:80]}" if request else "")
    return ModelError(fault, f"{opening}: {_message(content).rstrip('.')}. {advice}".strip(), retry_after)


def _message(content: Any) -> str:
    while isinstance(content, dict) and (inner := content.get("error") or content.get("message")):
        content = inner
    return " ".join(storable(str(content)).split())[:400] or "no reason was given"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
