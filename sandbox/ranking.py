"""The order of results, for loops and leaderboards alike."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from .options import Rank
from .times import Speedup

Item = TypeVar("Item")
SpeedupOf = Callable[[Item], Speedup | None]


def best_first(timed: Iterable[Item], by_call: SpeedupOf[Item], by_device: SpeedupOf[Item], rank: Rank) -> list[Item]:
    """Sorts by the low end of the interval. Under `device`, those that have no time on the device come last."""

    def lows(item: Item) -> tuple[float, float]:
        return _low(by_device(item)) if rank == "device" else 0, _low(by_call(item))

    ordered = sorted(timed, key=lows, reverse=True)
    return ordered if rank == "device" else _with_ties_broken(ordered, by_call, by_device)


def _low(speedup: Speedup | None) -> float:
    return speedup.low if speedup else 0


def _with_ties_broken(ordered: list[Item], by_call: SpeedupOf[Item], by_device: SpeedupOf[Item]) -> list[Item]:
    """Where calls cannot be told apart, because their intervals meet, the time on the device decides."""
    groups: list[list[Item]] = []
    for item in ordered:
        head, own = (by_call(groups[-1][0]) if groups and by_device(groups[-1][0]) else None), by_call(item)
        if head and own and own.high >= head.low:
            groups[-1].append(item)
        else:
            groups.append([item])
    return [item for group in groups for item in sorted(group, key=lambda each: -_low(by_device(each)))]
