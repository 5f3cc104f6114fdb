"""Races plans on the whole workload. The fastest that gives the same outputs is shipped."""

import functools
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kernelloop.errors import Cancelled
from kernelloop.folders import write_folder

from ..agent.wording import ratio_text
from ..sandbox.times import Speedup
from .bench.bench import EAGER, OURS, Race
from .bench.process import WorkloadFailed
from .bench.protocol import Bench, PlanProcess
from .compiling import CompileQueue
from .journal import StudyJournal
from .packaging.kernel_export import KernelExport
from .packaging.package import package_files
from .plans import Plan, obstacle_to
from .records import BEING_COMPILED, Decision, Study
from .standings import Entrant, Standings, beats
from .workload.messages import CallCounts, Served

_HOPELESS, _HOPELESS_FOR_A_PEER = 1.3, 2.0
"""A costlier mode of torch.compile seldom makes up for the first factor, and has not been seen to for the second."""
_AS_FAST = 0.97
_REMINDER_SECONDS, _POLL_SECONDS = 60, 0.2


class _Heat(NamedTuple):
    """One entrant's race."""

    race: Race
    counts: CallCounts

    def gain_over(self, rival: Entrant | None) -> Speedup:
        return self.race.speedup(OURS, _lane(rival) if rival else EAGER)


class Contest:
    def __init__(self, bench: Bench[Any], journal: StudyJournal, on_best: Callable[[Study], None]) -> None:
        self._bench, self._journal, self._settings = bench, journal, journal.study.settings
        self.standings = Standings(journal, bench.survey.entries, on_best)
        self._queue, self._numbers = CompileQueue(bench.room_for_compiling), itertools.count()
        self._exports: dict[str, KernelExport] = {}
        self._running: list[Entrant] = []
        self._crowded_out: set[Plan] = set()
        earlier = [*(x.speedup for x in journal.progress.trials), *(x.gain for x in journal.progress.decisions)]
        self.is_noisy = any(each.too_noisy for each in earlier if each)
        """Whether a plan gave the right outputs, and could not be timed."""

    @property
    def kept_kernels(self) -> Sequence[str]:
        return base.plan.kernels if (base := self.standings.base) else ()

    def take_up(self, exports: Mapping[str, KernelExport]) -> None:
        """Go on from the stored trials, whose kernels are `exports`. Later plans race the leaders, so those start."""
        standings = self.standings
        self._exports |= exports
        standings.restore(exports)
        self._running += standings.timed.values()
        while True:
            if standings.best is None:
                self._crown_runner_up()
            leader = next((x for x in (standings.base, standings.best, standings.peer) if x and not x.process), None)
            if leader is None:
                return
            self._journal.step(f"starting {leader.plan.name} again")
            try:
                leader.process = self._start(leader)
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
            entrant, base = self._entrant(plan), self.standings.base
            entrant.compile_cache = base.compile_cache if base and plan.kernels else None
            prepare = functools.partial(self._start_package, self._write_package(entrant), entrant)
            self._queue.submit(plan, prepare, first=first)

    def compile_around_kernels(self) -> None:
        if (base := self.standings.base) and base.plan.kernels:
            self._compile_around(base.plan)

    def _compile_around(self, plan: Plan) -> None:
        if not self._settings.eager_only:
            self.prepare(plan.model_copy(update={"compile_mode": "default"}), first=True)

    def consider(self, decision: Decision, export: KernelExport) -> None:
        """Adds a kernel to the others, and records the decision."""
        self._exports[decision.target], before = export, self.standings.base
        plan = (before.plan if before else Plan()).model_copy(update={"kernels": (*self.kept_kernels, decision.target)})
        entrant = self._entrant(plan)
        entrant.compile_cache = before.compile_cache if before else None
        if len(plan.kernels) == 1 and self._bench.room_for_compiling > 1:  # The first kernel is often the only one.
            self._compile_around(plan)
        if isinstance(heat := self._run_heat(entrant, [before, self.standings.best]), str):
            self._journal.decide(decision.model_copy(update={"reason": heat}))
        else:
            usage = heat.counts.targets.get(decision.target, Served(kernel_calls=0, reference_calls={}))
            served, gain = usage.kernel_calls / max(_all_calls(usage), 1), heat.gain_over(before)
            reason = f"The whole run is {'' if gain.is_gain else 'not clearly '}faster with it: {ratio_text(gain)}."
            if not served:
                reason = f"It serves no call in the model: {_commonest_cause(usage)}."
            elif gain.is_gain and (fault := self._cover_fault(entrant)):
                reason = fault
            self.is_noisy |= bool(served) and gain.too_noisy
            with self._journal.at_once():
                self._journal.decide(decision.model_copy(update={"reason": reason, "gain": gain, "served": served}))
                if entrant.is_covered:
                    self._place(entrant, heat)
        for outdated in (x for x in self._queue.plans if x.kernels and x.kernels != self.kept_kernels):
            self._drop(outdated, "its kernels are not those that were kept")
        self._close_idle()

    @contextmanager
    def racing_beside(self) -> Iterator[None]:
        """Races plans as they become ready, during a block that leaves the contest alone."""
        is_over, step = threading.Event(), self._journal.progress.step

        def race() -> None:
            while not is_over.wait(_POLL_SECONDS):
                if self._race_next():
                    self._drop_hopeless()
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
            self._crown_runner_up()

    def _confirm(self, best: Entrant) -> str | None:
        """Returns what speaks against it."""
        again, peer = self._entrant(best.plan), self.standings.peer
        again.compile_cache, again.is_covered = best.compile_cache, True
        peer = None if peer is best else peer
        best.close()
        if isinstance(heat := self._run_heat(again, [peer], is_final=True), str):
            return heat
        over_eager, over_peer = heat.gain_over(None), heat.gain_over(peer) if peer and peer.process else None
        if not self.standings.is_worth_shipping(again):
            self.is_noisy |= over_eager.too_noisy
            return self._shortfall(again) or f"It is {ratio_text(over_eager)} against eager."
        is_behind = peer and over_peer and over_peer.ratio < _AS_FAST and self.standings.is_worth_shipping(peer)
        if peer and over_peer and is_behind and self._cover_fault(peer) is None:
            return f"It is {ratio_text(over_peer)} against {peer.plan.name}."
        assert again.process
        self._journal.update(startup_seconds=again.process.startup_seconds)
        self.standings.crown(again, over_peer)
        return None

    def _crown_runner_up(self) -> None:
        while entrant := self.standings.runner_up():
            if (fault := self._cover_fault(entrant)) is None:
                self.standings.crown(entrant)
                return
            self.standings.withdraw(entrant, fault)

    def _race_next(self, seconds: float = 0) -> bool:
        """Waits so long for a plan to be ready, and races it. False if none is."""
        if finished := self._queue.take_finished(seconds):
            plan, found = finished
            self._race_one(self._entrant(plan), found)
        return finished is not None

    def _race_one(self, entrant: Entrant, found: PlanProcess | WorkloadFailed) -> None:
        if isinstance(found, WorkloadFailed):
            if not self._retries(entrant, str(found)):
                self._report(entrant, f"The model fails with it. {str(found)[-600:]}")
            return
        self._journal.step(f"racing {entrant.plan.name}")
        entrant.process = found
        if not isinstance(heat := self._run_heat(entrant, [self.standings.best]), str):
            self._place(entrant, heat)
        elif not self._retries(entrant, heat):
            self._report(entrant, heat)
        self._close_idle()

    def _retries(self, entrant: Entrant, fault: str) -> bool:
        """Queues it again if it ran out of memory for the first time. Other plans may have held that memory."""
        if "out of memory" not in fault or entrant.plan in self._crowded_out:
            return False
        self._crowded_out.add(entrant.plan)
        entrant.close()
        self._journal.announce(f"{entrant.plan.name}: it ran out of memory, and is tried again")
        self.prepare(entrant.plan, first=entrant.plan.compile_mode is None)
        return True

    def _run_heat(self, entrant: Entrant, rivals: Sequence[Entrant | None], *, is_final: bool = False) -> _Heat | str:
        """Against eager and the rivals. A text says why it is out."""
        try:
            process = entrant.process = entrant.process or self._start(entrant, is_final=is_final)
            race = self._bench.race(process, {_lane(x): x.process for x in rivals if x and x.process})
            counts = self._bench.counts(process)
            entrant.peak_bytes = self._bench.peak_bytes(process) if self._bench.survey.trains else None
        except WorkloadFailed as failure:
            entrant.close()
            return f"The model fails with it. {failure}"
        if race.agreement.fault:
            return f"It changes the model's outputs: {race.agreement.fault}."
        if entrant.plan.cuda_graphs and not counts.graph_replays:
            return "No call could be replayed: each waits for the GPU, or changes the model or its arguments."
        if (entrant.plan.compile_mode or entrant.plan.loss_head) and (
            counts.whole.kernel_calls <= 0 or _has_failed_to_compile(counts)
        ):
            return f"It serves no call: {_commonest_cause(counts.whole)}."
        entrant.speedup, entrant.seconds, entrant.agreement = (
            race.speedup(OURS, EAGER),
            race.seconds(OURS),
            race.agreement,
        )
        self.standings.note_eager(race.seconds(EAGER))
        return _Heat(race, counts)

    def _place(self, entrant: Entrant, heat: _Heat) -> None:
        """It takes the lead if it beats the best so far, and is right on the untimed calls too."""
        best, over_eager = self.standings.best, heat.gain_over(None)
        gain, rival = heat.gain_over(best), best.plan if best else Plan()
        self.is_noisy |= over_eager.too_noisy
        if not (self.standings.is_worth_shipping(entrant) and (best is None or beats(entrant.plan, rival, gain))):
            self.standings.record(
                entrant, self._shortfall(entrant) or f"It is {ratio_text(gain)} against {rival.name}."
            )
        elif fault := self._cover_fault(entrant):
            if not self._retries(entrant, fault):
                self._report(entrant, fault)
            return
        else:
            with self._journal.at_once():
                self.standings.record(entrant, "")
                self.standings.crown(entrant)
        lead = ", the best so far" if self.standings.best is entrant else ""
        self._journal.announce(f"{entrant.plan.name}: {ratio_text(over_eager)} against eager{lead}")

    def _shortfall(self, entrant: Entrant) -> str | None:
        return None if self.standings.fits(entrant.peak_bytes) else f"It takes over {self._settings.memory_gib:g} GiB."

    def _cover_fault(self, entrant: Entrant) -> str | None:
        """Checks it on the calls that are not timed, and keeps what it has then compiled."""
        if entrant.is_covered:
            return None
        compiles = entrant.plan.compile_mode or (
            self._bench.device.kind == "cuda" and entrant.plan.parts != ["CUDA graphs"]
        )
        try:
            process = entrant.process = entrant.process or self._start(entrant)
            found = self._bench.check_cover(process, entrant.plan)
            entrant.compile_cache = self._bench.compile_cache_of(process) if compiles else None
        except WorkloadFailed as failure:
            return f"The model fails with it on other calls than those of run(model). {failure}"
        if found.fault:
            return f"It changes the model's outputs on other calls than those of run(model): {found.fault}."
        entrant.is_covered = True
        return None

    def _drop_hopeless(self) -> None:
        for plan in self._queue.plans:
            factor = _HOPELESS_FOR_A_PEER if plan.is_peer else _HOPELESS
            if (plainer := plan.plainer(self._bench.device.kind)) and self.standings.is_far_behind(plainer, factor):
                self._drop(plan, f"{plainer.name} takes over {factor:g} times as long as the best")

    def _drop(self, plan: Plan, cause: str) -> None:
        self._queue.drop(plan)
        self.standings.note(plan, f"It was dropped, since {cause}.")

    def _report(self, entrant: Entrant, reason: str) -> None:
        self.standings.withdraw(entrant, reason)
        self._journal.announce(f"{entrant.plan.name}: {reason}")

    def _entrant(self, plan: Plan) -> Entrant:
        self._running.append(entrant := Entrant(plan, [self._exports[name] for name in plan.kernels]))
        return entrant

    def _close_idle(self) -> None:
        """Each process holds a copy of the model."""
        for entrant in self._running:
            if entrant not in (self.standings.base, self.standings.best, self.standings.peer):
                entrant.close()

    def _write_package(self, entrant: Entrant, *, warms_up: bool = False) -> Path:
        """A trial is warmed up by the run itself, which spares it the compiling for calls that only a winner needs."""
        entries = [x if warms_up else x.model_copy(update={"warm_up": []}) for x in self._bench.survey.entries]
        folder = self._bench.folder / f"package{next(self._numbers)}" / "accelerated"
        write_folder(package_files(entrant.exports, entrant.recipe(entries)), folder)
        return folder

    def _start(self, entrant: Entrant, *, is_final: bool = False) -> PlanProcess:
        return self._start_package(self._write_package(entrant, warms_up=is_final), entrant)

    def _start_package(self, package: Path, entrant: Entrant, cancel: threading.Event | None = None) -> PlanProcess:
        how = {"frozen_weights": self._settings.frozen_weights}
        return self._bench.accelerated(package, entrant.plan, entrant.compile_cache, **how, cancel=cancel)

    def _note_shares(self) -> None:
        """Inside a graph, a module has no time of its own."""
        best, profile = self.standings.best, self._journal.progress.profile
        if best and best.process and profile and best.plan.parts == ["kernels"]:
            names = [target.name for target in profile.targets if {*best.plan.kernels}.isdisjoint(target.inside)]
            self._journal.update(shares_after=self._bench.shares(best.process, names))


def _lane(rival: Entrant) -> str:
    return repr(rival.plan)


def _all_calls(usage: Served) -> int:
    return usage.kernel_calls + sum(usage.reference_calls.values())


def _commonest_cause(usage: Served) -> str:
    return next((cause for cause, _ in Counter(usage.reference_calls).most_common(1)), "none reaches it")


def _has_failed_to_compile(counts: CallCounts) -> bool:
    return "torch.compile failed" in counts.whole.reference_calls
