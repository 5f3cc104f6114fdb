"""Ids. Those of attempts, runs and batches sort by age, so one index serves both look-up and paging."""

import hashlib
import secrets
import threading
import time

from ...problems.spec import Problem

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_lock = threading.Lock()
_last = 0


def new_id() -> str:
    """Milliseconds, then 35 random bits. Within a process each id is larger than the one before."""
    global _last
    with _lock:
        _last = number = max(_last + 1, time.time_ns() // 10**6 << 35 | secrets.randbits(35))
    return "".join(_ALPHABET[number >> shift & 31] for shift in range(75, -1, -5))


def derived_id(*parts: object) -> str:
    """Equal for equal parts, on any machine."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:20]


def problem_id(problem: Problem, version: int | None = None) -> str:
    return derived_id(problem.name, problem.digest, version)
