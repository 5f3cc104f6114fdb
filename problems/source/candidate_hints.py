"""GPU MODE's `#!POPCORN` lines, which name the task and the GPU that a candidate was written for."""

import re

_HEADER_LINE = re.compile(r"^[ \t]*(?:#|//)!POPCORN[ \t]+(\w+)[ \t]++(.*\S)", re.MULTILINE | re.IGNORECASE)


def popcorn_header(source: str) -> dict[str, str]:
    """GPU MODE's `#!POPCORN leaderboard NAME` and `#!POPCORN gpu NAME` lines, by key."""
    return {key.lower().removesuffix("s"): value for key, value in reversed(_HEADER_LINE.findall(source))}


def header_warning(source: str, hardware: str) -> str | None:
    """Set when the candidate says that it was written for another GPU."""
    wanted = popcorn_header(source).get("gpu")
    if wanted is None or any(name in hardware.upper() for name in re.split(r"[\s,]+", wanted.upper()) if name):
        return None
    return f"Its #!POPCORN line names {wanted[:80]}, and it was judged on {hardware}."
