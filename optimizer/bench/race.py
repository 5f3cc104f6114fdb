"""What one race has found: each process's times, and whether ours agreed with eager."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...sandbox.judge.timing.statistics import TimedTurn, estimate, to_speedup, typical_seconds
from ...sandbox.times import Speedup
from ..workload import messages
from .process import WorkloadFailed

EAGER, OURS = "eager", "ours"
_FAR_BEHIND = 0.8
_PROCESS_NOISE = 0.01
"""Two processes that run the same code differ by about this much, however long they are timed."""


@dataclass
class Race:
    turns: dict[str, list[TimedTurn]]
    agreement: messages.Agreement = field(default_factory=messages.Agreement)
    """The first fault, or else the largest error and the widest bound."""
    failures: dict[str, str] = field(default_factory=dict)
    """Of one of the others, by its name. The race ended there."""

    def note(self, agreement: messages.Agreement) -> messages.Agreement:
        widest = {x: max(getattr(agreement, x), getattr(self.agreement, x)) for x in ("error", "bound")}
        self.agreement = agreement.model_copy(update=widest)
        return agreement

    def until_a_rival_fails(self, rounds: Iterable[bool]) -> Iterator[bool]:
        try:
            yield from rounds
        except WorkloadFailed:
            if not self.failures:
                raise

    def speedup(self, name: str, over: str) -> Speedup:
        return to_speedup(estimate(self.turns[over], self.turns[name]), _PROCESS_NOISE)

    def is_far_behind(self) -> bool:
        """Whether ours has clearly lost to one of the others. More rounds would only cost runs of eager."""
        return any(self.speedup(OURS, name).high < _FAR_BEHIND for name in self.turns.keys() - {OURS})

    def seconds(self, name: str) -> float:
        return typical_seconds(self.turns[name])
