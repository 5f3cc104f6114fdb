"""Where the marks of each chart go. Positions are percentages, so a chart fits any width without scaling its text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...sandbox.options import Rank
from ...sandbox.times import Timing
from ..records.attempts import ranked
from ..records.runs import Step
from .wording import tone

_PLOT_TOP, _PLOT_BOTTOM, _FAILURE_ROW = 4.0, 86.0, 95.0
_MOST_SAMPLES = 200
_MOST_LINKED_DOTS = 1000
_CROWD_KINDS = ("correct", "failed", "skipped")


class Mark(NamedTuple):
    at: float
    value: float


@dataclass(frozen=True)
class LogScale:
    """Twice as fast is the same distance everywhere."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "LogScale":
        usable = [value for value in values if 0 < value < math.inf] or [1.0]
        margin = max((max(usable) / min(usable)) ** 0.06, 1.1)
        return cls(min(usable) / margin, max(usable) * margin, start, end)

    def __call__(self, value: float) -> float:
        inside = min(value, self.high) if value > self.low else self.low
        share = math.log(inside / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 2)

    def ticks(self, most: int) -> list[Mark]:
        """The densest set of round values that has room."""
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        values: list[float] = []
        for steps in ([tenth / 10 for tenth in range(10, 100)], (1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1, 3), (1,)):
            every = (step * 10.0**decade for decade in decades for step in steps)
            values = [value for value in every if self.low <= value <= self.high] or values
            if len(values) <= most:
                break
        return [Mark(self(value), value) for value in values[:: math.ceil(len(values) / most)]]


class Dot(NamedTuple):
    step: Step
    kind: str
    """`best`, `correct`, `confirmation`, `failed`, `skipped` or `pending`."""
    x: float
    y: float
    interval: tuple[float, float] | None = None


class Crowd(NamedTuple):
    """The dots of one kind as two paths, which a browser draws far sooner than thousands of links."""

    kind: str
    dots: str
    intervals: str


@dataclass(frozen=True)
class ProgressChart:
    dots: list[Dot]
    crowds: list[Crowd]
    best_path: str
    speedups: list[Mark]
    numbers: list[Mark]
    baselines: dict[str, Mark]
    floor: float = _PLOT_BOTTOM + 4
    failure_row: float = _FAILURE_ROW


def history(steps: Sequence[Step], baselines: Mapping[str, float], rank: Rank = "call") -> ProgressChart:
    """A run's attempts in order, under the line of the best gain so far."""
    ratios = [step.attempt.ranked_ratio(rank) for step in steps if step.attempt and step.attempt.ratio]
    y_of = LogScale.around([*ratios, *baselines.values()], _PLOT_BOTTOM, _PLOT_TOP)
    last = max([10, *(step.proposal.number for step in steps)])

    def x_of(number: int) -> float:
        return round(100 * (number - 0.5) / last, 2)

    dots, best, path = [], None, f"M0 {y_of(1)}"
    for step in steps:
        attempt, x = step.attempt, x_of(step.proposal.number)
        speedup = attempt and attempt.is_usable and (attempt.speedup_by(rank) or attempt.speedup_by("call"))
        if not (attempt and speedup):
            dots.append(Dot(step, _untimed_kind(step), x, _FAILURE_ROW))
            continue
        kind = "confirmation" if step.proposal.origin == "confirmation" else "correct"
        if kind == "correct" and speedup.is_gain and (best is None or ranked([best, attempt], rank)[0] is attempt):
            kind, best = "best", attempt
            path += f"H{x}V{y_of(speedup.ratio)}"
        dots.append(Dot(step, kind, x, y_of(speedup.ratio), (y_of(speedup.low), y_of(speedup.high))))

    spacing = next(each * 10**power for power in range(10) for each in (1, 2, 5) if last / (each * 10**power) <= 8)
    merged = _CROWD_KINDS if len(dots) > _MOST_LINKED_DOTS else ()
    return ProgressChart(
        dots=[dot for dot in dots if dot.kind not in merged],
        crowds=[_crowd(kind, [dot for dot in dots if dot.kind == kind]) for kind in merged],
        best_path=f"{path}H{dots[-1].x}" if dots else "",
        speedups=y_of.ticks(8),
        numbers=[Mark(x_of(number), number) for number in range(spacing, last + 1, spacing)],
        baselines={name: Mark(y_of(ratio), ratio) for name, ratio in baselines.items()},
    )


def _crowd(kind: str, dots: Sequence[Dot]) -> Crowd:
    intervals = (f"M{dot.x} {dot.interval[0]}V{dot.interval[1]}" for dot in dots if dot.interval)
    return Crowd(kind, "".join(f"M{dot.x} {dot.y}h0" for dot in dots), "".join(intervals))


def _untimed_kind(step: Step) -> str:
    if step.attempt is None:
        return "skipped" if step.proposal.skipped else "pending"
    return {"bad": "failed", "busy": "pending"}.get(tone(step.attempt), "skipped")


class Strip(NamedTuple):
    name: str
    timing: Timing
    median: float
    samples: list[tuple[float, int]]


class Distributions(NamedTuple):
    strips: list[Strip]
    ticks: list[Mark]


def distributions(times: Mapping[str, Timing]) -> Distributions:
    """One row of dots for each contender, on one axis."""
    values = [value for timing in times.values() for value in (timing.median_us, *timing.samples_us)]
    x_of = LogScale.around(values, 2, 98)
    strips = []
    for name, timing in sorted(times.items(), key=lambda item: item[0] != "candidate"):
        samples = timing.samples_us[:: len(timing.samples_us) // _MOST_SAMPLES + 1]
        # Steps of the golden ratio spread equal times evenly over the row's height.
        spread = [(x_of(value), round(20 + 60 * (index * 0.618 % 1))) for index, value in enumerate(samples)]
        strips.append(Strip(name, timing, x_of(timing.median_us), spread))
    return Distributions(strips, x_of.ticks(5))
