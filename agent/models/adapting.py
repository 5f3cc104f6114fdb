"""Fits a request to a server, by what its error says: the limit that it names, or the field that it refuses."""

import re
from collections.abc import Set
from typing import Any

from .base import TokenLimits

_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{2,9})\b"
_CAP = r"max_?(?:completion_?|output_?|new_)?tokens"
_REQUEST_LIMITS = (
    rf"max_model_len\D{{0,30}}{_NUMBER}",
    rf"maximum context length (?:is|of) {_NUMBER}",
    rf"context (?:size|length|window)(?: is| of)?(?: only)? \(?{_NUMBER}",
    rf"request too large.{{0,200}}?\blimit:? {_NUMBER}",
    rf"context limit: \d+ \+ \d+ > {_NUMBER}",
    rf"tokens > {_NUMBER} maximum",
    rf"\+ \W?{_CAP}\W? must be <= {_NUMBER}",
)
_REPLY_LIMITS = (
    rf"{_CAP}.{{0,80}}?(?:less than or equal to|<=|at most|not exceed|(?:greater|more|larger) than)\W{{1,3}}{_NUMBER}",
    rf"{_CAP}\W{{1,3}}\d+ > {_NUMBER}",
    rf"{_CAP}.{{0,60}}?\[1, ?{_NUMBER}\]",
    rf"{_CAP}.{{0,60}}?(?:model limit of|maximum (?:value )?(?:is|of)) {_NUMBER}",
)
_REFUSAL = re.compile(
    r"unsupported|(not|n't) (\w+ )?(support|permit|allow|accept)|unknown|unrecognized|unexpected|extra_forbidden",
    re.IGNORECASE,
)
_OPTIONAL = frozenset(
    {"include", "prompt_cache_key", "stream_options", "cache_control", "strict"}
    | {"temperature", "reasoning", "reasoning_effort", "output_config", "thinking"}
)
"""Not the cap, which holds a run to its budget, nor `store`, which keeps the user's code from being stored."""
_OF_EVERY_TURN = frozenset(
    {"role", "content", "type", "id", "name", "tool_calls", "tool_call_id", "call_id", "arguments", "output", "summary"}
)
_ALSO_CALLED = {"include": "encrypted.content", "stream_options": "include_usage", "output_config": "effort"}

RequestBody = dict[str, Any]


def limits_in(said: str) -> TokenLimits | None:
    """The limit on tokens that an error names."""
    if request := _first_number(_REQUEST_LIMITS, said):
        return TokenLimits(request=request)
    return TokenLimits(reply=reply) if (reply := _first_number(_REPLY_LIMITS, said)) else None


def refused_field(said: str, body: RequestBody) -> str | None:
    """The first field that an error refuses, of those that this request holds and can do without."""
    if not _REFUSAL.search(said):
        return None
    places = {}
    for name in _optional_fields(body):
        words = "|".join(filter(None, [re.escape(name), _ALSO_CALLED.get(name)]))
        if found := re.search(rf"\b(?:{words})\b", said, re.IGNORECASE):
            places[name] = found.start()
    return min(places, key=places.__getitem__, default=None)


def without_fields(body: RequestBody, names: Set[str]) -> RequestBody:
    """At the top of the request, and in each of its turns, tools and system blocks."""

    def kept(part: Any) -> Any:
        return {name: value for name, value in part.items() if name not in names} if isinstance(part, dict) else part

    return {name: [*map(kept, value)] if isinstance(value, list) else value for name, value in kept(body).items()}


def _optional_fields(body: RequestBody) -> set[str]:
    """A turn holds whatever the server streamed, and some servers do not take all of that back."""
    parts = [part for value in body.values() if isinstance(value, list) for part in value if isinstance(part, dict)]
    of_turns = {name for turn in body.get("messages") or body["input"] for name in turn} - _OF_EVERY_TURN
    return ({name for part in (body, *parts) for name in part} & _OPTIONAL) | (of_turns - body.keys())


def _first_number(patterns: tuple[str, ...], said: str) -> int | None:
    found = next(filter(None, (re.search(pattern, said, re.IGNORECASE) for pattern in patterns)), None)
    return int(found[1].replace(",", "")) if found else None
