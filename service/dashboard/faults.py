"""An error, in words that say what to do about it."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from kernelloop.errors import InvalidCandidate, KernelloopError

from ..api.errors import ErrorReply, error_response

FAULTS = (KernelloopError, ValidationError, RequestValidationError, HTTPException)

_LABEL = "write each as key=value, with only letters, digits and _ . / - in the key"
_FORMS = {
    "model": "write it as openai/NAME or anthropic/NAME, or leave it empty",
    "label": _LABEL,
    "labels": _LABEL,
    "device": "write auto, cpu, cuda or cuda:N",
    "candidate_class": "write the name of a Python class",
}
"""In place of the pattern that a field must match."""
_PLACES = ("path", "query", "body", "search", "options")
"""They hold fields, and no form shows them."""
_WITHOUT_ROUTE = {
    404: "There is no page at this address. Check it for a typing mistake.",
    405: "This address is only for a form's button. Go back to its page.",
    413: "That is too much for a form. For a large problem, use `kernelloop problems import`.",
}


def explain(error: Exception) -> tuple[int, str]:
    """The status, and the message."""
    if isinstance(error, InvalidCandidate):
        return 400, str(error)
    if isinstance(error, ValidationError | RequestValidationError):
        return 422, " ".join(dict.fromkeys(map(_in_words, error.errors()[:5])))
    if isinstance(error, HTTPException) and error.status_code in _WITHOUT_ROUTE:
        return error.status_code, _WITHOUT_ROUTE[error.status_code]
    reply = error_response(error)
    return reply.status_code, ErrorReply.model_validate_json(bytes(reply.body)).error.message


def _in_words(fault: Mapping[str, Any]) -> str:
    field = next((str(part)[:100] for part in fault["loc"] if part not in _PLACES), "")
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "string_pattern_mismatch":
        message = _FORMS.get(field, "write it as one line of plain text")
    elif fault["type"] == "extra_forbidden":
        message = "there is no such setting"
    return f"{field}: {message}." if field else f"{message[:1].upper()}{message[1:]}."
