"""When a search ends, and how much of it may be underway at once."""

from dataclasses import dataclass
from typing import Self

from ..history import History, least_speedup, needs_judging
from ..proposers.base import Stop
from ..settings import RunSettings

DEFAULT_MODEL_ATTEMPTS = 20
DEFAULT_SECONDS = {"cpu": 60.0, "cuda": 300.0}


@dataclass(frozen=True)
class Limits:
    """A run's limits on attempts, time and progress.

    Those on tokens and dollars are kept by the proposer that spends them.
    """

    settings: RunSettings
    attempts: int | None
    seconds_with_gain: float | None
    """The default for a search without a model. It never ends a search that has found nothing yet."""

    @classmethod
    def of(cls, settings: RunSettings, device_kind: str, *, asks_model: bool) -> Self:
        chosen = settings.attempts or settings.seconds or settings.plateau
        if asks_model:
            bounded = chosen or settings.tokens or settings.dollars
            return cls(settings, settings.attempts if bounded else DEFAULT_MODEL_ATTEMPTS, None)
        return cls(settings, settings.attempts, None if chosen or settings.target else DEFAULT_SECONDS[device_kind])

    def out_of_time(self, history: History, seconds: float) -> Stop | None:
        """The stop for a time limit, if one has passed. Work that is underway is then given up."""
        if self.settings.seconds and seconds >= self.settings.seconds:
            return Stop("seconds", f"The limit of {self.settings.seconds:g} s was reached.")
        if self.seconds_with_gain and seconds >= self.seconds_with_gain and history.contenders(1):
            return Stop("seconds", f"The search stopped at its default of {self.seconds_with_gain:g} s.")
        return None

    def reached(self, history: History, writing: int) -> Stop | None:
        """The stop for any other limit that is reached.

        Work that is underway is then finished, since it is paid for.
        """
        target, plateau = self.settings.target, self.settings.plateau
        if target and any(least_speedup(entry) >= target for entry in history.tries):
            return Stop("target", f"The target of {target:g}x was reached.")
        if self.attempts and len(history.tries) + writing >= self.attempts:
            return Stop("attempts", f"The limit of {self.attempts} attempt{'s' * (self.attempts > 1)} was reached.")
        if plateau and history.tries_since_gain() >= plateau:
            return Stop("plateau", f"{plateau} attempts in a row brought no gain.")
        return None

    def width(self, history: History) -> int:
        """How many proposals may be underway at once.

        The first goes alone, and half of those left are kept back, so that they can learn from others.
        """
        finished = sum(not needs_judging(entry) or entry.verdict is not None for entry in history.tries)
        if not finished:
            return 1
        return max(1, min(self.settings.parallel, (self.attempts - finished) // 2 if self.attempts else 2**30))
