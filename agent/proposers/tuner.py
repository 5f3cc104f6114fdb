"""Searches the knobs that a candidate declares. It needs no model."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..history import History, speedup
from .base import Draft, Intent
from .knobs import Knob, Value, read_knobs, set_knobs

MOST_SETTINGS = 16
"""For one candidate."""
WITHIN_REACH = 1.5
"""A candidate is tuned only if the best is at most this many times faster."""


class Tuner:
    """Moves one knob at a time from the best setting so far. A grid that is small enough is then tried whole."""

    def __init__(self, beam: int) -> None:
        self._beam = beam

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | None:
        leaders = history.beam(self._beam)
        tuned = [history.untuned(entry).attempt for entry in history.tries if entry.proposal.origin == "tuner"]
        for leader in leaders:
            if tuned.count(history.untuned(leader).attempt) >= MOST_SETTINGS:
                continue
            if speedup(leader) * WITHIN_REACH < speedup(leaders[0]):
                break
            source = leader.proposal.source or ""
            knobs = read_knobs(source)
            for change in _changes(knobs):
                variant = set_knobs(source, change)
                if history.first_with(variant) is None:
                    setting = ", ".join(f"{knob.name}={change.get(knob.name, knob.value)}" for knob in knobs)
                    return Intent("tuner", setting[:120], Draft(variant), leader.attempt)
        return None


def _changes(knobs: list[Knob]) -> Iterator[dict[str, Value]]:
    """Nearest first."""
    steps = [
        (_distance(knob, value), knob.name, value) for knob in knobs for value in knob.choices if value != knob.value
    ]
    for _, name, value in sorted(steps, key=lambda step: step[0]):
        yield {name: value}
    if knobs and math.prod(len(knob.choices) for knob in knobs) <= MOST_SETTINGS:
        for values in itertools.product(*(knob.choices for knob in knobs)):
            yield {knob.name: value for knob, value in zip(knobs, values, strict=True)}


def _distance(knob: Knob, value: Value) -> int:
    here = knob.choices.index(knob.value) if knob.value in knob.choices else len(knob.choices) // 2
    return abs(knob.choices.index(value) - here)
