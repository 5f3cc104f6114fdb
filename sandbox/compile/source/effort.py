"""Holds the splitter's work to a multiple of its input. A file that needs more is built whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_FREE_STEPS, _STEPS_A_CHARACTER = 300_000, 10
_steps_left: ContextVar[list[int] | None] = ContextVar("steps_left", default=None)


class Unsplittable(Exception):
    """The source has something that we cannot divide with certainty. The message says what."""


@contextmanager
def in_proportion_to(source: str) -> Iterator[None]:
    before = _steps_left.set([_FREE_STEPS + _STEPS_A_CHARACTER * len(source)])
    try:
        yield
    finally:
        _steps_left.reset(before)


def spend(steps: int) -> None:
    """Charges work to the splitter's budget. Code that may go over the same tokens many times calls it."""
    if left := _steps_left.get():
        left[0] -= steps
        if left[0] < 0:
            raise Unsplittable("it is too intricate to divide quickly")
