"""The random draws of reference and candidate, lined up for reading side by side."""

from itertools import zip_longest
from typing import NamedTuple

from ...problems.findings import DrawReport
from ...problems.rng.patterns import Loop, fold, identity

_MOST_ROWS = 40


class DrawRow(NamedTuple):
    reference: Loop | None
    candidate: Loop | None
    differs: bool


def side_by_side(report: DrawReport) -> list[DrawRow]:
    """The rows around the first difference, or else the first ones."""
    pairs = zip_longest(fold(report.reference), fold(report.candidate))
    rows = [DrawRow(ours, theirs, _key(ours) != _key(theirs)) for ours, theirs in pairs]
    first = max(0, next((index for index, row in enumerate(rows) if row.differs), 0) - _MOST_ROWS // 2)
    return rows[first : first + _MOST_ROWS]


def _key(loop: Loop | None) -> object:
    return loop and (loop.repeats, [identity(draw) for draw in loop.body])
