"""Which targets are searched, and with how much of the limits."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelloop.errors import ProblemError

from ..agent.run.limits import DEFAULT_MODEL_ATTEMPTS
from ..agent.settings import RunSettings
from .records import TargetSearch
from .workload.messages import Survey
from .workload.report import WorkloadProfile, WorkloadTarget

LEAST_WORTH = 1.03
"""A gain end to end that is smaller than this cannot be told from noise."""
_SHARE_FOR_SEARCHES = 0.6
"""Of the time that is left. The rest is for compiling and racing."""
_LIMITS = ("attempts", "seconds", "tokens", "dollars")


def targets_to_search(profile: WorkloadProfile, only: Sequence[str]) -> list[WorkloadTarget]:
    """By falling share, so that a layer comes before its parts."""
    known = {name for target in profile.targets if target.is_recordable for name in (target.name, target.class_name)}
    if unknown := [name for name in only if name not in known]:
        listed = ", ".join(dict.fromkeys(target.class_name for target in profile.targets))
        raise ProblemError(" ".join([f"The workload has no target {unknown[0]}. It has {listed}.", *profile.notes]))
    if only:
        return [target for target in profile.targets if target.is_recordable]
    worthwhile = [target for target in profile.targets if target.is_recordable and target.most_gain >= LEAST_WORTH]
    return [target for target in worthwhile if not target.is_stack] or worthwhile


def left_to_gain(
    waiting: Sequence[WorkloadTarget], kept: Sequence[tuple[WorkloadTarget, float]], *, is_asked_for: bool
) -> list[WorkloadTarget]:
    """Kept kernels, each with its gain, take over the calls inside them and make all other calls count for more.

    A target whose calls they have mostly taken comes last, since its verdicts would still pay for all of those.
    """
    served, gain = [target for target, _ in kept], math.prod(gain for _, gain in kept)
    left = [(x, _share_left(x, served)) for x in waiting if not any(each.name in x.inside for each in served)]
    worthwhile = [(target, share) for target, share in left if is_asked_for or share * gain >= 1 - 1 / LEAST_WORTH]
    return [target for target, _ in sorted(worthwhile, key=lambda pair: pair[1] < pair[0].share / 2)]


def _share_left(target: WorkloadTarget, served: Sequence[WorkloadTarget]) -> float:
    """At most. What two of the served targets have in common may hold the same calls of it."""
    parts = [target.share_inside.get(each.name, 0.0) for each in served]
    in_common = sum(one.share_inside.get(other.name, 0.0) for one in served for other in served)
    return target.share - max(0.0, *parts, sum(parts) - in_common)


@dataclass
class StudyBudget:
    settings: RunSettings
    left: dict[str, float]
    asks_model: bool

    @classmethod
    def of(
        cls, settings: RunSettings, seconds_left: float | None, earlier: Iterable[TargetSearch], *, asks_model: bool
    ) -> "StudyBudget":
        """`seconds_left` are the whole study's. `earlier` are its searches from before it was interrupted."""
        left = {name: value for name in _LIMITS if (value := getattr(settings, name))}
        budget = cls(settings, left or ({"attempts": DEFAULT_MODEL_ATTEMPTS} if asks_model else {}), asks_model)
        for search in earlier:
            budget.charge(search)
        budget.left |= {} if seconds_left is None else {"seconds": seconds_left * _SHARE_FOR_SEARCHES}
        return budget

    def portion(self, waiting: Sequence[WorkloadTarget]) -> RunSettings | None:
        """For the first of those that wait, by its share of their time. None once a limit is used up."""
        if any(value <= 0 for value in self.left.values()):
            return None
        part = waiting[0].share / sum(target.share for target in waiting) if waiting[0].share else 1
        limits = {name: value * part for name, value in self.left.items()}
        if "seconds" in limits and not self.asks_model:  # Such a search ends by itself, and gives nothing if it is cut.
            limits["seconds"] = self.left["seconds"]
        counts = {name: max(round(limits[name]), 1) for name in ("attempts", "tokens") if name in limits}
        return self.settings.model_copy(update=limits | counts)

    def charge(self, search: TargetSearch) -> None:
        """What a target did not use goes to the next."""
        self.left = {name: value - _spent(search)[name] for name, value in self.left.items()}

    def refund(self, search: TargetSearch) -> None:
        """Before a run goes on, since its limits count what it has spent so far."""
        self.left = {name: value + _spent(search)[name] for name, value in self.left.items()}


def _spent(search: TargetSearch) -> dict[str, float]:
    seconds = search.outcome.seconds if search.outcome else 0
    return {"attempts": search.attempts, "seconds": seconds, "tokens": search.tokens, "dollars": search.dollars}


def rough_seconds(survey: Survey, profile: WorkloadProfile, searches: int, compiled: int, side_by_side: int) -> float:
    """For the rest of a study without a model, within a factor of three or so. `compiled` counts plans."""
    graphs = min(sum(len(entry.warm_up) for entry in survey.entries), 6) or 1
    one_compile = 15 + graphs * (4 + 0.02 * profile.operators / max(survey.calls, 1))
    one_race = 15 + 40 * survey.seconds
    return (
        min(searches, 3) * (45 + one_race)
        + math.ceil(compiled / side_by_side) * one_compile
        + (compiled + 1) * one_race
    )
