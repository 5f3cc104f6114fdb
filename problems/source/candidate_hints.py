"""What a candidate's text says of how it is meant to be judged. No verdict rests on it."""

import re

from ..spec import Problem
from ..text import is_native

_HEADER_LINE = re.compile(r"^[ \t]*(?:#|//)!POPCORN[ \t]+(\w+)[ \t]++(.*\S)", re.MULTILINE | re.IGNORECASE)
_BINDING = re.compile(r'\.\s*def\s*\(\s*"(\w+)"')


def popcorn_header(source: str) -> dict[str, str]:
    """GPU MODE's `#!POPCORN leaderboard NAME` and `#!POPCORN gpu NAME` lines, by key."""
    return {key.lower().removesuffix("s"): value for key, value in reversed(_HEADER_LINE.findall(source))}


def header_warning(source: str, hardware: str) -> str | None:
    """Set when the candidate says that it was written for another GPU."""
    wanted = popcorn_header(source).get("gpu")
    if wanted is None or any(name in hardware.upper() for name in re.split(r"[\s,]+", wanted.upper()) if name):
        return None
    return f"Its #!POPCORN line names {wanted[:80]}, and it was judged on {hardware}."


def implies_backward(problem: Problem, source: str) -> bool:
    """Whether this is a backward kernel for a robust-kbench task that has both parts."""
    if "func_backward.py" not in problem.files or not is_native(source):
        return False
    bound = _BINDING.findall(source)
    return "backward" in bound and "forward" not in bound
