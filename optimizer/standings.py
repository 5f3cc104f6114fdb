"""What is known of each plan, and which one leads. It keeps the study's record up to date."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..agent.wording import ratio_text
from ..sandbox.times import Speedup
from .bench.process import WorkloadProcess
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .plans import Plan, PlanResult, quotient, sources_of_gain
from .records import EndToEnd, Recipe, Study
from .workload.messages import Agreement, Entry

_TIE = 1.02
"""A plan with more parts must be clearly faster. One with as many must be this much faster, and one with fewer may be
half of that slower."""


@dataclass(eq=False)
class Entrant:
    plan: Plan
    exports: Sequence[KernelExport] = ()
    process: WorkloadProcess | None = None
    speedup: Speedup | None = None
    """Over eager. Set once its outputs were right and it was timed."""
    seconds: float = 0.0
    agreement: Agreement = field(default_factory=Agreement)
    is_covered: bool = False
    """It has passed the check on the calls that are not timed, too."""
    compile_cache: str | None = None

    def recipe(self, entries: Sequence[Entry]) -> Recipe:
        return Recipe(plan=self.plan, entries=[*entries], compile_cache=self.compile_cache)

    def close(self) -> None:
        self.process = self.process and self.process.close()


def beats(challenger: Plan, leader: Plan, gain: Speedup) -> bool:
    """`gain` is the challenger's over the leader. A tie goes to the simpler plan."""
    more_parts = len(challenger.parts) - len(leader.parts)
    return gain.is_gain or (more_parts <= 0 and gain.ratio > (_TIE**-0.5 if more_parts else _TIE))


class Standings:
    def __init__(self, journal: StudyJournal, entries: Sequence[Entry], on_best: Callable[[Study], None]) -> None:
        self._journal, self._entries, self._on_best = journal, entries, on_best
        self.timed: dict[Plan, Entrant] = {}
        """Those that may still be shipped, or be the peer."""
        self.best: Entrant | None = None
        self._speedups: dict[Plan, Speedup] = {}

    @property
    def peer(self) -> Entrant | None:
        """The fastest plan that is nothing but `torch.compile`."""
        return max((each for each in self.timed.values() if each.plan.is_peer), key=_ratio, default=None)

    def runner_up(self) -> Entrant | None:
        gains = (each for each in self.timed.values() if each.speedup and each.speedup.is_gain)
        return max(gains, key=_ratio, default=None)

    def is_far_behind(self, plan: Plan, factor: float) -> bool:
        """False while its time is not known."""
        return plan in self._speedups and self._speedups[plan].ratio * factor < (_ratio(self.best) if self.best else 1)

    def note(self, plan: Plan, reason: str, seconds: float | None = None, speedup: Speedup | None = None) -> None:
        """A plan with more kernels takes the row of the one before it."""
        rows = {row.name: row for row in self._journal.progress.plans}
        rows[plan.name] = PlanResult(name=plan.name, seconds=seconds, reason=reason, speedup=speedup, plan=plan)
        self._journal.update(plans=[*rows.values()])

    def record(self, entrant: Entrant, reason: str) -> None:
        assert entrant.speedup
        self.timed[entrant.plan], self._speedups[entrant.plan] = entrant, entrant.speedup
        self.note(entrant.plan, reason, entrant.seconds, entrant.speedup)

    def withdraw(self, entrant: Entrant, reason: str) -> None:
        self.timed.pop(entrant.plan, None)
        self.note(entrant.plan, reason, entrant.seconds or None, entrant.speedup)
        if entrant is self.best:
            self.crown(None)

    def crown(self, entrant: Entrant | None, over_peer: Speedup | None = None) -> None:
        """Makes it the plan that is shipped. Without `over_peer`, that is taken from their own races."""
        before, self.best = self.best, entrant
        if entrant and before and before is not entrant and before.plan.name != entrant.plan.name:
            self.note(before.plan, f"{entrant.plan.name} does better.", before.seconds, before.speedup)
        kept = entrant.plan.kernels if entrant else ()
        decisions = [x.model_copy(update={"kept": x.target in kept}) for x in self._journal.progress.decisions]
        figures = self._figures(entrant, over_peer) if entrant else dict.fromkeys(_FIGURES) | {"sources": {}}
        self._journal.update(decisions=decisions, plan=(entrant.plan if entrant else Plan()).name, **figures)
        if entrant:
            self.record(entrant, "It is the fastest that passes the check.")
        self._on_best(self._journal.study)

    def summary(self) -> str:
        progress = self._journal.progress
        assert progress.end_to_end
        eager, peer = progress.end_to_end.eager, progress.end_to_end.compile
        over_peer = f", and {ratio_text(peer)} against torch.compile ({progress.compile_mode})" if peer else ""
        factors = [f"{speedup.ratio:.2f}x from {part}" for part, speedup in progress.sources.items()]
        apart = f": {', '.join(factors)}" if len(factors) > 1 else ""
        plan = f"Its plan is {progress.plan}{apart}."
        return f"The whole workload is {ratio_text(eager)} as fast as eager{over_peer}. {plan}"

    def _figures(self, entrant: Entrant, over_peer: Speedup | None) -> dict[str, object]:
        assert entrant.speedup
        if (peer := self.peer) and peer.speedup and over_peer is None:
            over_peer = Speedup(ratio=1, low=1, high=1) if peer is entrant else quotient(entrant.speedup, peer.speedup)
        sources = sources_of_gain(entrant.plan, self._speedups | {entrant.plan: entrant.speedup})
        return {
            "recipe": entrant.recipe(self._entries),
            "end_to_end": EndToEnd(eager=entrant.speedup, compile=over_peer),
            "compile_mode": peer.plan.compile_mode if peer else None,
            "sources": sources,
            "cuda_graphs": sources.get("CUDA graphs"),
            "seconds_before": entrant.seconds * entrant.speedup.ratio,
            "seconds_after": entrant.seconds,
            "error": entrant.agreement.error,
            "error_bound": entrant.agreement.bound,
        }


_FIGURES = (
    *("recipe", "end_to_end", "compile_mode", "cuda_graphs"),
    *("seconds_before", "seconds_after", "error", "error_bound"),
)


def _ratio(entrant: Entrant) -> float:
    return entrant.speedup.ratio if entrant.speedup else 0.0
