"""What is known of each plan, and which one leads. It keeps the study's record up to date."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..agent.wording import ratio_text
from ..sandbox.times import Speedup
from .bench.protocol import PlanProcess
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .plans import Plan, PlanResult, on_one_scale, quotient, sources_of_gain
from .records import EndToEnd, PlanTrial, Recipe, Study
from .workload.messages import Agreement, EntryPoint

_TIE = 1.02
"""A plan with more parts must be clearly faster. One with as many must be this much faster, and one with fewer may be
half of that slower."""
_MEASURED = ("speedup", "seconds", "agreement", "peak_bytes", "is_covered", "compile_cache")
"""What a `PlanTrial` keeps of an `Entrant`."""


@dataclass(eq=False)
class Entrant:
    plan: Plan
    exports: Sequence[KernelExport] = ()
    process: PlanProcess | None = None
    speedup: Speedup | None = None
    """Over eager. Set once its outputs were right and it was timed."""
    seconds: float = 0.0
    agreement: Agreement = field(default_factory=Agreement)
    peak_bytes: int | None = None
    is_covered: bool = False
    """It has passed the check on the calls that are not timed, too."""
    compile_cache: str | None = None

    def recipe(self, entries: Sequence[EntryPoint]) -> Recipe:
        return Recipe(plan=self.plan, entries=[*entries], compile_cache=self.compile_cache)

    def close(self) -> None:
        self.process = self.process and self.process.close()


def beats(challenger: Plan, leader: Plan, gain: Speedup) -> bool:
    """`gain` is the challenger's over the leader. A tie goes to the simpler plan."""
    more_parts = challenger.complexity - leader.complexity
    return gain.is_gain or (more_parts <= 0 and gain.ratio > (_TIE**-0.5 if more_parts else _TIE))


class Standings:
    def __init__(self, journal: StudyJournal, entries: Sequence[EntryPoint], on_best: Callable[[Study], None]) -> None:
        self._journal, self._entries, self._on_best = journal, entries, on_best
        self.timed: dict[Plan, Entrant] = {}
        """Those that may still be shipped, or be the peer."""
        self.best: Entrant | None = None
        self._speedups: dict[Plan, Speedup] = {}
        self._paces: dict[Plan, float] = {Plan(): 1.0}
        """Speed-ups over eager by way of each plan's rival, since eager's own time moves with the host's load."""

    def restore(self, exports: Mapping[str, KernelExport]) -> None:
        """From the stored trials. `exports` are by target, and lack what was refuted. No entrant has a process yet."""
        progress = self._journal.progress
        self._speedups = {trial.plan: trial.speedup for trial in progress.trials if trial.speedup}
        self._paces |= {plan: speedup.ratio for plan, speedup in self._speedups.items()}
        for trial in progress.trials:
            if not trial.is_out and exports.keys() >= {*trial.plan.kernels}:
                kernels = [exports[name] for name in trial.plan.kernels]
                self.timed[trial.plan] = Entrant(trial.plan, kernels, **{x: getattr(trial, x) for x in _MEASURED})
        self.best = self.timed.get(progress.recipe.plan) if progress.recipe else None
        for plan in [x.plan for x in progress.trials if not x.is_out and x.plan not in self.timed]:
            self.withdraw(Entrant(plan), "One of its kernels has since failed when it was judged again.")
        if progress.recipe and self.best is None:
            self.crown(None)

    def has_tried(self, plan: Plan) -> bool:
        return any(trial.plan == plan for trial in self._journal.progress.trials)

    @property
    def base(self) -> Entrant | None:
        """What the next kernel is added to: the graphs, if they pay, and the kernels so far.

        It has the channels last wherever that works, since the targets were recorded so.
        """
        uncompiled = (x for x in self.timed.values() if not x.plan.compile_mode)
        useful = (x for x in uncompiled if x.plan.kernels or x.plan.channels_last or _is_gain(x))
        return max(useful, key=lambda each: (len(each.plan.kernels), each.plan.channels_last), default=None)

    @property
    def peer(self) -> Entrant | None:
        """The fastest plan that is nothing but `torch.compile`."""
        return max((each for each in self.timed.values() if each.plan.is_peer), key=_ratio, default=None)

    @property
    def eager_fits(self) -> bool:
        profile = self._journal.progress.profile
        return self.fits(profile.training.peak_bytes if profile and profile.training else None)

    def fits(self, peak_bytes: int | None) -> bool:
        return (peak_bytes or 0) <= (self._journal.study.settings.memory_gib or math.inf) * 2**30

    def is_worth_shipping(self, entrant: Entrant) -> bool:
        """Where the plain model takes too much memory, a slower plan is worth it too."""
        return bool(entrant.speedup) and self.fits(entrant.peak_bytes) and (_is_gain(entrant) or not self.eager_fits)

    def runner_up(self) -> Entrant | None:
        return max(filter(self.is_worth_shipping, self.timed.values()), key=_ratio, default=None)

    def compare(self, plan: Plan, rival: Plan, gain: Speedup) -> None:
        """`gain` is the plan's over the rival, in one race."""
        self._paces[plan] = self._paces[rival] * gain.ratio

    def is_far_behind(self, plan: Plan, factor: float) -> bool:
        """False while its time is not known, or while no plan has met the limit on memory."""
        return (
            (bool(self.best) or self.eager_fits)
            and plan in self._paces
            and self._paces[plan] * factor < self._paces[self.best.plan if self.best else Plan()]
        )

    def note(self, plan: Plan, reason: str, entrant: Entrant | None = None) -> None:
        figures = {x: getattr(entrant, x) for x in ("seconds", "speedup", "peak_bytes") if entrant and entrant.speedup}
        self._set_row(PlanResult(name=plan.name, reason=reason, plan=plan, **figures))

    def note_eager(self, seconds: float) -> None:
        """The times before and after follow it, so that all times are on one scale."""
        profile, plan = self._journal.progress.profile, Plan()
        if gain := self._journal.progress.end_to_end:
            self._journal.update(seconds_before=seconds, seconds_after=seconds / gain.eager.ratio)
        peak = profile.training.peak_bytes if profile and profile.training else None
        self._set_row(
            PlanResult(name=plan.name, seconds=seconds, reason="The plain model.", peak_bytes=peak, plan=plan)
        )

    def record(self, entrant: Entrant, reason: str) -> None:
        assert entrant.speedup
        self.timed[entrant.plan], self._speedups[entrant.plan] = entrant, entrant.speedup
        self._keep_trial(entrant, reason)

    def withdraw(self, entrant: Entrant, reason: str) -> None:
        self.timed.pop(entrant.plan, None)
        with self._journal.at_once():
            self._keep_trial(entrant, reason)
            if entrant is self.best:
                self.crown(None)

    def crown(self, entrant: Entrant | None, over_peer: Speedup | None = None) -> None:
        """Makes it the plan that is shipped. Without `over_peer`, that is taken from their own races."""
        before, self.best = self.best, entrant
        if entrant and before and before is not entrant and before.plan.name != entrant.plan.name:
            self.note(before.plan, f"{entrant.plan.name} does better.", before)
        kept = entrant.plan.kernels if entrant else ()
        decisions = [x.model_copy(update={"kept": x.target in kept}) for x in self._journal.progress.decisions]
        figures = self._figures(entrant, over_peer) if entrant else dict.fromkeys(_FIGURES) | {"sources": {}}
        with self._journal.at_once():
            self._journal.update(decisions=decisions, plan=(entrant.plan if entrant else Plan()).name, **figures)
            if entrant:
                self.record(entrant, "It is the fastest that passes the check.")
        self._on_best(self._journal.study)

    def summary(self) -> str:
        progress = self._journal.progress
        assert progress.end_to_end
        eager, peer = progress.end_to_end.eager, None if progress.shipped.plan.is_peer else progress.end_to_end.compile
        over_peer = f", and {ratio_text(peer)} against torch.compile ({progress.compile_mode})" if peer else ""
        factors = [f"{speedup.ratio:.2f}x from {part}" for part, speedup in progress.sources.items()]
        apart = f": {', '.join(factors)}" if len(factors) > 1 else ""
        plan = f"Its plan is {progress.plan}{apart}."
        if self.best and self.best.peak_bytes and progress.profile and (training := progress.profile.training):
            ours, eagers = self.best.peak_bytes / 2**30, training.peak_bytes / 2**30
            plan += f" Its peak memory is {ours:.3g} GiB, against {eagers:.3g}."
        return f"The whole workload is {ratio_text(eager)} as fast as eager{over_peer}. {plan}"

    def _keep_trial(self, entrant: Entrant, reason: str) -> None:
        measured = {name: getattr(entrant, name) for name in _MEASURED} | {"speedup": self._speedups.get(entrant.plan)}
        trial = PlanTrial.model_validate(measured | {"plan": entrant.plan, "is_out": entrant.plan not in self.timed})
        with self._journal.at_once():
            self._journal.update(trials=[*(x for x in self._journal.progress.trials if x.plan != trial.plan), trial])
            self.note(entrant.plan, reason, entrant)

    def _set_row(self, row: PlanResult) -> None:
        """A plan with more kernels takes the row of the one before it."""
        rows = {each.name: each for each in self._journal.progress.plans} | {row.name: row}
        self._journal.update(plans=on_one_scale(sorted(rows.values(), key=lambda each: each.plan != Plan())))

    def _figures(self, entrant: Entrant, over_peer: Speedup | None) -> dict[str, object]:
        assert entrant.speedup
        if (peer := self.peer) and peer.speedup and over_peer is None:
            over_peer = (
                Speedup(ratio=1, low=1, high=1)
                if peer.plan == entrant.plan
                else quotient(entrant.speedup, peer.speedup)
            )
        sources = sources_of_gain(entrant.plan, self._speedups | {entrant.plan: entrant.speedup})
        eager = next((each.seconds for each in self._journal.progress.plans if each.plan == Plan()), None)
        before = eager or entrant.seconds * entrant.speedup.ratio
        return {
            "recipe": entrant.recipe(self._entries),
            "end_to_end": EndToEnd(eager=entrant.speedup, compile=over_peer),
            "compile_mode": peer.plan.compile_mode if peer else None,
            "sources": sources,
            "cuda_graphs": sources.get("CUDA graphs"),
            "seconds_before": before,
            "seconds_after": before / entrant.speedup.ratio,
            "error": entrant.agreement.error,
            "error_bound": entrant.agreement.bound,
        }


_FIGURES = (
    *("recipe", "end_to_end", "compile_mode", "cuda_graphs"),
    *("seconds_before", "seconds_after", "error", "error_bound"),
)


def _ratio(entrant: Entrant) -> float:
    return entrant.speedup.ratio if entrant.speedup else 0.0


def _is_gain(entrant: Entrant) -> bool:
    return entrant.speedup is not None and entrant.speedup.is_gain
