"""The one shape of an error: `{"error": {"code": ..., "message": ...}}`."""

import logging
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import PydanticSerializationError
from starlette.exceptions import HTTPException

from kernelloop.errors import InfraError, ProblemError, Refused
from kernelloop.record import Record

from ...sandbox.verdict import Notice

log = logging.getLogger(__name__)

_HTTP_CODES = {400: "bad_json", 404: "not_found", 405: "method_not_allowed", 413: "too_large"}


class ErrorReply(Record):
    error: Notice


def error_response(error: Exception) -> JSONResponse:
    headers: dict[str, str] = {}
    match error:
        case Refused():
            status, code, message = error.status, error.code, str(error)
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
            headers |= {"Retry-After": str(error.retry_after)} if error.retry_after else {}
        case ProblemError():
            status, code, message = 400, error.code, str(error)
        case InfraError():
            log.warning("%s", error)
            status, code, message = 507 if error.code == "disk_full" else 503, error.code, str(error)
            headers = {"Retry-After": "2"}
        case RequestValidationError():
            status, code, message = 422, "invalid_request", _describe(error)
        case HTTPException():
            status, code, message = error.status_code, _HTTP_CODES.get(error.status_code, "refused"), error.detail
            headers = dict(error.headers or {})
        case UnicodeError() | PydanticSerializationError():
            status, code, message = 400, "bad_text", "The request holds text that is not valid Unicode."
        case _:
            status, code, message = 500, "internal_error", "The server failed. Its log has the details."
    notice = Notice(code=code, message=message.encode(errors="replace").decode())
    return JSONResponse(ErrorReply(error=notice).model_dump(), status, headers)


Respond = Callable[[Request, Exception], Awaitable[Response]]


def handle_errors(app: FastAPI, handle: Respond) -> None:
    known = (ProblemError, InfraError, RequestValidationError, HTTPException, UnicodeError, PydanticSerializationError)
    for kind in (*known, Exception):
        app.add_exception_handler(kind, handle)


def _describe(error: RequestValidationError) -> str:
    """Says where and what, and does not echo the input, which may be huge."""
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        return f"The body is not valid JSON: {faults[0].get('ctx', {}).get('error')}."
    if isinstance(faults[0].get("input"), bytes):
        return "The body must be JSON, sent with `Content-Type: application/json`."
    return "; ".join(f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg'][:300]}" for each in faults[:5])
