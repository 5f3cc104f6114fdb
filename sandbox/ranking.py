"""The order of results, for loops and leaderboards alike."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from .verdict import Speedup

Item = TypeVar("Item")


def with_ties_broken(
    best_first: Sequence[Item], by_call: Callable[[Item], Speedup | None], by_device: Callable[[Item], Speedup | None]
) -> list[Item]:
    """Where calls cannot be told apart, because their intervals meet, the time on the device decides."""
    groups: list[list[Item]] = []
    for item in best_first:
        head, own = (by_call(groups[-1][0]) if groups and by_device(groups[-1][0]) else None), by_call(item)
        if head and own and own.high >= head.low:
            groups[-1].append(item)
        else:
            groups.append([item])

    def device_low(item: Item) -> float:
        return found.low if (found := by_device(item)) else 0

    return [item for group in groups for item in sorted(group, key=device_low, reverse=True)]
