"""Races plans on the whole workload. The fastest that gives the same outputs is shipped."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from kernelloop.errors import Cancelled

from ..agent.wording import ratio_text
from .bench.process import WorkloadFailed
from .bench.protocol import Bench, PlanProcess
from .compiling import CompileQueue
from .heats import Heat, Heats, RivalFailed, commonest_cause
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .plans import Plan, obstacle_to
from .records import BEING_COMPILED, Decision, Study
from .standings import Entrant, Standings, beats
from .workload.messages import Served

_HOPELESS, _HOPELESS_FOR_A_PEER = 1.3, 2.0
"""A costlier mode of torch.compile seldom makes up for the first factor, and has not been seen to for the second."""
_AS_FAST = 0.97
_OVERTAKEN = 1.1
"""Two plans that have only met a common rival must differ by this much."""
_RACING = "racing "
_REMINDER_SECONDS, _POLL_SECONDS = 60, 0.2
_Rivals = Callable[[], Sequence[Entrant | None]]


class _Challenge(NamedTuple):
    """A heat that was won, by a plan that is still being compiled for the calls that are not timed."""

    entrant: Entrant
    heat: Heat
    rival: Entrant | None


class Contest:
    def __init__(self, bench: Bench[Any], journal: StudyJournal, on_best: Callable[[Study], None]) -> None:
        self._bench, self._journal, self._settings = bench, journal, journal.study.settings
        self.standings = Standings(journal, bench.survey.entries, on_best)
        self._queue, self._heats = CompileQueue(bench.room_for_compiling), Heats(bench, journal, self.standings)
        self._challenges: dict[Plan, _Challenge] = {}
        earlier = [*(x.speedup for x in journal.progress.trials), *(x.gain for x in journal.progress.decisions)]
        self.is_noisy = any(each.too_noisy for each in earlier if each)
        """Whether a plan gave the right outputs, and could not be timed."""

    @property
    def kept_kernels(self) -> Sequence[str]:
        return base.plan.kernels if (base := self.standings.base) else ()

    def take_up(self, exports: Mapping[str, KernelExport]) -> None:
        """Go on from the stored trials, whose kernels are `exports`. Later plans race the leaders, so those start."""
        standings = self.standings
        standings.restore(exports)
        self._heats.restore(exports)
        while True:
            self._crown_runner_up()
            leader = next((x for x in (standings.base, standings.best, standings.peer) if x and not x.process), None)
            if leader is None:
                return
            self._journal.step(f"starting {leader.plan.name} again")
            try:
                self._heats.start(leader)
            except WorkloadFailed as failure:
                self._report(leader, f"The model fails with it. {failure}")

    def close(self, reason: str) -> None:
        """`reason` is for the plans that are still compiling, or racing."""
        for plan in [each.plan for each in self._journal.progress.plans if each.reason == BEING_COMPILED]:
            self.standings.note(plan, reason)
        self._queue.close()

    def prepare(self, plan: Plan, *, first: bool = False) -> None:
        """Starts it in the background, which may mean compiling."""
        if self.standings.has_tried(plan) or plan in self._queue.plans:
            return
        if obstacle := obstacle_to(plan, self._bench.device.kind, self._bench.survey):
            self.standings.note(plan, obstacle)
        else:
            self.standings.note(plan, BEING_COMPILED)
            entrant, base = self._heats.entrant(plan), self.standings.base
            entrant.compile_cache = base.compile_cache if base and plan.kernels else None
            self._queue.submit(plan, self._heats.preparing(entrant), first=first)

    def compile_around_kernels(self) -> None:
        if (base := self.standings.base) and base.plan.kernels:
            self._compile_around(base.plan)

    def _compile_around(self, plan: Plan) -> None:
        if not self._settings.eager_only:
            self.prepare(plan.model_copy(update={"compile_mode": "default"}), first=True)

    def consider(self, decision: Decision, export: KernelExport) -> None:
        """Adds a kernel to the others, and records the decision."""
        self._heats.exports[decision.target], before = export, self.standings.base
        plan = (before.plan if before else Plan()).model_copy(update={"kernels": (*self.kept_kernels, decision.target)})
        entrant = self._heats.entrant(plan)
        entrant.compile_cache = before.compile_cache if before else None
        if len(plan.kernels) == 1 and self._bench.room_for_compiling > 1:  # The first kernel is often the only one.
            self._compile_around(plan)
        heat = self._run_heat(entrant, lambda: [self.standings.base, self.standings.best])
        if before is not self.standings.base:  # What it was added to has failed.
            entrant.close()
            return self.consider(decision, export)
        if isinstance(heat, str):
            self._journal.decide(decision.model_copy(update={"reason": heat}))
        else:
            usage = heat.counts.targets.get(decision.target, Served(kernel_calls=0, reference_calls={}))
            served, gain = usage.kernel_calls / max(_all_calls(usage), 1), heat.gain_over(before)
            reason = f"The whole run is {'' if gain.is_gain else 'not clearly '}faster with it: {ratio_text(gain)}."
            if not served:
                reason = f"It serves no call in the model: {commonest_cause(usage)}."
            elif gain.is_gain and (fault := self._heats.cover_fault(entrant)):
                reason = fault
            self.is_noisy |= bool(served) and gain.too_noisy
            with self._journal.at_once():
                self._journal.decide(decision.model_copy(update={"reason": reason, "gain": gain, "served": served}))
                if entrant.is_covered:
                    self._place(entrant, heat)
        for outdated in (x for x in self._queue.plans if x.kernels and x.kernels != self.kept_kernels):
            self._drop(outdated, "its kernels are not those that were kept")
        self._heats.close_idle()

    @contextmanager
    def racing_beside(self, after: Future[None] | None = None) -> Iterator[None]:
        """Races plans that are ready, once `after` has succeeded, during a block that leaves the contest alone."""
        is_over = threading.Event()

        def race() -> None:
            while not is_over.wait(_POLL_SECONDS):
                step, may_race = self._journal.progress.step, after is None or (after.done() and not after.exception())
                if may_race and self._race_next():
                    self._drop_hopeless()
                    if self._journal.progress.step.startswith(_RACING):
                        self._journal.update(step=step)

        with ThreadPoolExecutor(1) as beside:
            racing = beside.submit(race)
            try:
                yield
            finally:
                is_over.set()
            racing.result()

    def race_prepared(self, until: Sequence[Plan] | None = ()) -> None:
        """Those that are ready, and then on `until` none of these is left. None stands for all."""

        def awaited() -> list[Plan]:
            return [plan for plan in self._queue.plans if until is None or plan in until]

        reminded_at = -_REMINDER_SECONDS
        while True:
            seconds = _POLL_SECONDS if awaited() else 0
            while self._race_next(seconds):
                seconds, reminded_at = 0, -_REMINDER_SECONDS
            self._drop_hopeless()
            if not awaited():
                return
            if self._journal.stop.is_set():
                raise Cancelled
            if time.monotonic() - reminded_at > _REMINDER_SECONDS:
                reminded_at = time.monotonic()
                verb = "compiling" if any(plan.compile_mode for plan in awaited()) else "starting"
                self._journal.step(f"{verb} {', '.join(plan.name for plan in awaited())}")

    def conclude(self) -> None:
        """The best of many measurements is too good, so the winner is measured again, as its user will start it."""
        self._note_shares()
        while best := self.standings.best:
            self._journal.step(f"measuring the package of {best.plan.name} in a new process")
            if (fault := self._confirm(best)) is None:
                break
            self.standings.withdraw(best, f"When it was measured again: {fault}")
            self._journal.step(f"{best.plan.name} is withdrawn. {fault}")
            self._heats.close_idle()
            self._crown_runner_up()

    def _confirm(self, best: Entrant) -> str | None:
        """Returns what speaks against it."""

        def other_peer() -> Entrant | None:
            return None if self.standings.peer is best else self.standings.peer

        again = self._heats.entrant(best.plan)
        again.compile_cache, again.is_covered = best.compile_cache, True
        best.close()
        if isinstance(heat := self._run_heat(again, lambda: [other_peer()], is_final=True), str):
            return heat
        over_eager, over_peer = heat.gain_over(None), heat.gain_over(peer) if (peer := other_peer()) else None
        if not self.standings.is_worth_shipping(again):
            self.is_noisy |= over_eager.too_noisy
            return self._shortfall(again) or f"It is {ratio_text(over_eager)} against eager."
        is_behind = peer and over_peer and over_peer.ratio < _AS_FAST and self.standings.is_worth_shipping(peer)
        if peer and over_peer and is_behind and self._heats.cover_fault(peer) is None:
            return f"It is {ratio_text(over_peer)} against {peer.plan.name}."
        assert again.process
        self._journal.update(startup_seconds=again.process.startup_seconds)
        self.standings.crown(again, over_peer)
        return None

    def _crown_runner_up(self) -> None:
        """Unless a plan leads."""
        while self.standings.best is None and (entrant := self.standings.runner_up()):
            if not entrant.is_covered:  # It may have to be compiled again.
                self._journal.step(f"checking {entrant.plan.name}, which is next in line")
            if fault := self._heats.cover_fault(entrant):
                self.standings.withdraw(entrant, fault)
            else:
                self.standings.crown(entrant)

    def _race_next(self, seconds: float = 0) -> bool:
        """Waits so long for a plan to be ready, and races it. False if none is."""
        if finished := self._queue.take_finished(seconds):
            plan, found = finished
            challenge = self._challenges.pop(plan, None)
            self._race_one(challenge.entrant if challenge else self._heats.entrant(plan), found, challenge)
        return finished is not None

    def _race_one(self, entrant: Entrant, found: PlanProcess | WorkloadFailed, challenge: _Challenge | None) -> None:
        if isinstance(found, WorkloadFailed):
            if self._heats.has_another_try(entrant, str(found)):
                self.prepare(entrant.plan, first=entrant.plan.compile_mode is None)
            else:
                self._report(entrant, f"The model fails with it. {str(found)[-600:]}")
            return
        self._journal.step(f"{_RACING}{entrant.plan.name}")
        entrant.process = found
        won = challenge.heat if challenge and challenge.rival is self.standings.best else None
        if isinstance(heat := won or self._run_heat(entrant, lambda: [self.standings.best]), str):
            self._report(entrant, heat)
        else:
            self._place(entrant, heat, may_wait=challenge is None and self._has_a_long_cover(entrant.plan))
        self._heats.close_idle()

    def _has_a_long_cover(self, plan: Plan) -> bool:
        """Other lengths and batches of a fixed cache take minutes to compile. A kernel may win before that."""
        return bool(plan.compile_mode) and plan.fixed_caches and self._bench.room_for_compiling > 1

    def _run_heat(self, entrant: Entrant, rivals: _Rivals, *, is_final: bool = False) -> Heat | str:
        """A text says why it is out. A rival that fails is withdrawn, and the heat is run with the next in line."""
        while True:
            heat = self._heats.run(entrant, [*filter(None, rivals())], is_final=is_final)
            if isinstance(heat, RivalFailed):
                self._report(heat.rival, heat.fault)
                self._crown_runner_up()
            elif isinstance(heat, Heat) or not self._heats.has_another_try(entrant, heat):
                return heat

    def _place(self, entrant: Entrant, heat: Heat, *, may_wait: bool = False) -> None:
        """It takes the lead if it beats the best so far, and is right on the untimed calls too.

        If it `may_wait`, it is first compiled for those in the background.
        """
        best, over_eager = self.standings.best, heat.gain_over(None)
        gain, rival = heat.gain_over(best), best.plan if best else Plan()
        self.is_noisy |= over_eager.too_noisy
        self.standings.compare(entrant.plan, rival, gain)
        if not (self.standings.is_worth_shipping(entrant) and (best is None or beats(entrant.plan, rival, gain))):
            self.standings.record(
                entrant, self._shortfall(entrant) or f"It is {ratio_text(gain)} against {rival.name}."
            )
        elif may_wait:
            self._challenges[entrant.plan] = _Challenge(entrant, heat, best)
            self._queue.submit(entrant.plan, self._heats.preparing_cover(entrant), first=True)
        elif fault := self._heats.cover_fault(entrant):
            return self._report(entrant, fault)
        else:
            with self._journal.at_once():
                self.standings.record(entrant, "")
                self.standings.crown(entrant)
        lead = ", the best so far" if self.standings.best is entrant else ""
        self._journal.announce(f"{entrant.plan.name}: {ratio_text(over_eager)} against eager{lead}")

    def _shortfall(self, entrant: Entrant) -> str | None:
        return None if self.standings.fits(entrant.peak_bytes) else f"It takes over {self._settings.memory_gib:g} GiB."

    def _drop_hopeless(self) -> None:
        for plan in self._queue.plans:
            factor = _HOPELESS_FOR_A_PEER if plan.is_peer else _HOPELESS
            if plan in self._challenges:
                if (best := self.standings.best) and self.standings.is_far_behind(plan, _OVERTAKEN):
                    self._queue.drop(plan)
                    self.standings.record(self._challenges.pop(plan).entrant, f"{best.plan.name} does better.")
            elif (plainer := plan.plainer(self._bench.device.kind)) and self.standings.is_far_behind(plainer, factor):
                self._drop(plan, f"{plainer.name} takes over {factor:g} times as long as the best")

    def _drop(self, plan: Plan, cause: str) -> None:
        self._queue.drop(plan)
        self._challenges.pop(plan, None)
        self.standings.note(plan, f"It was dropped, since {cause}.")

    def _report(self, entrant: Entrant, reason: str) -> None:
        self.standings.withdraw(entrant, reason)
        self._journal.announce(f"{entrant.plan.name}: {reason}")

    def _note_shares(self) -> None:
        """Inside a graph, a module has no time of its own."""
        best, profile = self.standings.best, self._journal.progress.profile
        if best and best.process and profile and best.plan.parts == ["kernels"]:
            names = [target.name for target in profile.targets if {*best.plan.kernels}.isdisjoint(target.inside)]
            self._journal.update(shares_after=self._bench.shares(best.process, names))


def _all_calls(usage: Served) -> int:
    return usage.kernel_calls + sum(usage.reference_calls.values())
