"""One study from start to end: profile, search for kernels while plans compile, race them, and ship the best."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelloop.errors import Cancelled, InfraError, KernelloopError, ProblemError

from ..agent.ledger import Ledger, Outcome, Winner, ending_for
from ..agent.run.observer import Observer
from ..agent.settings import HostSettings, RunSettings
from ..problems.spec import Problem
from .backend import StudyBackend
from .bench.protocol import Bench
from .budget import StudyBudget, left_to_gain, rough_seconds, targets_to_search
from .contest import Contest
from .journal import StudyJournal
from .packaging.kernel_export import ExportOptions, KernelExport, export_kernel
from .plans import Plan, compiled_plans, quick_plans
from .records import Decision, Study, TargetSearch
from .target_recorder import TargetRecorder
from .workload.report import WorkloadProfile, WorkloadTarget

log = logging.getLogger(__name__)

_LAST_SECONDS = 4.0
"""Of `--seconds`, for starting and ending the command and its processes."""


@dataclass(frozen=True)
class StudySite:
    """What only the owner of the machine may choose. Never stored, and never taken from a request."""

    own_folder: Path | None = None
    readable: Sequence[Path] = ()
    targets_folder: Path | None = None
    """Where the targets' problems stay. Without one, they are stored in the database."""
    host: HostSettings = field(default_factory=HostSettings)
    on_step: Callable[[str], None] = lambda _: None
    on_best: Callable[[Study], None] = lambda _: None
    """Called whenever another plan leads, or none does any longer."""
    watch: Callable[[Ledger], AbstractContextManager[Observer]] = lambda _: nullcontext(Observer())


def carry_out(backend: StudyBackend, study: Study, workload: Problem, site: StudySite, stop: threading.Event) -> Study:
    """Run a study from where its progress stands to its end. An error is recorded as its outcome, not raised."""
    journal, search = StudyJournal(backend, study, stop, site.on_step), study.settings.search
    limit = _TimeLimit(search.seconds, study.progress.seconds_used, stop)
    try:
        with closing(backend.open_bench(workload, search.options, stop, journal.waiting_for_device)) as bench:
            outcome = _Studying(backend, journal, bench, site, limit).run()
    except Cancelled:
        leader = journal.progress.recipe
        outcome = _cut_short(limit, f"Its best plan is {leader.plan.name}." if leader else "No plan had won yet.")
    except KernelloopError as error:
        outcome = Outcome(ending=ending_for(error.owner), message=str(error))
    except Exception as error:
        log.debug("Study %s failed", study.id, exc_info=True)
        outcome = Outcome(ending="error", message=f"The study failed. {type(error).__name__}: {error}")
    limit.close()
    journal.update(step="done", run=None, outcome=outcome.model_copy(update={"seconds": journal.seconds}))
    return journal.close()


class _TimeLimit:
    """Stops the study when its seconds are used up."""

    def __init__(self, seconds: float | None, used: float, stop: threading.Event) -> None:
        self.is_reached, self._stop = False, stop
        self._end = seconds and time.monotonic() + max(seconds - _LAST_SECONDS, 0.8 * seconds) - used
        self._timer = threading.Timer(min(self.seconds_left or 0, threading.TIMEOUT_MAX), self._reach)
        self._timer.daemon = True
        if seconds:
            self._timer.start()

    @property
    def seconds_left(self) -> float | None:
        return self._end - time.monotonic() if self._end else None

    def close(self) -> None:
        self._timer.cancel()

    def _reach(self) -> None:
        self.is_reached = not self._stop.is_set()
        self._stop.set()


def _cut_short(limit: _TimeLimit, result: str) -> Outcome:
    if limit.is_reached:
        return Outcome(ending="seconds", message=f"Its time was used up. {result}")
    return Outcome(ending="stopped", message=f"It was stopped. {result}")


class _Studying:
    def __init__(
        self, backend: StudyBackend, journal: StudyJournal, bench: Bench[Any], site: StudySite, limit: _TimeLimit
    ) -> None:
        self._backend, self._journal, self._bench, self._site, self._limit = backend, journal, bench, site, limit
        self._settings, self._workload = journal.study.settings, journal.study.workload
        self._asks_model = self._settings.search.model is not None or site.host.command is not None
        self._is_library_alone = not self._asks_model and self._settings.search.start_from is None
        self._recorder = TargetRecorder(bench, backend, journal, site.targets_folder)

    def run(self) -> Outcome:
        is_resumed = self._journal.progress.chosen is not None
        self._journal.step(
            "loading the workload, to go on from where it was" if is_resumed else "profiling the workload"
        )
        self._bench.take_survey()
        self._refuse_idle_options()
        if not self._settings.optimize:
            profile = self._recorder.with_problems(self._profile_of(self._settings.only))
            self._journal.update(profile=profile)
            message = f"A run takes {profile.seconds:.3g} s, and is bound by {profile.bound_by}."
            return Outcome(ending="exhausted", message=message)
        contest, unfinished = Contest(self._bench, self._journal, self._site.on_best), "The study failed first."
        try:
            self._hold(contest)
        except Cancelled:
            unfinished = "The time was used up first." if self._limit.is_reached else "The study was stopped first."
            standings = contest.standings
            return _cut_short(self._limit, standings.summary() if standings.best else "No plan had won yet.")
        finally:
            contest.close(unfinished)
        return self._outcome(contest)

    def _refuse_idle_options(self) -> None:
        trains = self._bench.survey.trains
        if trains and (self._settings.only or self._asks_model or self._settings.search.start_from):
            raise ProblemError("No kernel is sought for a workload that trains. Leave out --only, --model and --from.")
        if self._settings.memory_gib and not trains:
            raise ProblemError("--memory-gib is for a workload that trains.", "bad_option")

    def _profile_of(self, only: Sequence[str], *, is_outline: bool = False) -> WorkloadProfile:
        profile = self._bench.profile(only, as_on_a_gpu=self._bench.device.kind == "cuda", is_outline=is_outline)
        targets_to_search(profile, only)  # It refuses unknown names.
        return profile

    def _profile(self) -> WorkloadProfile:
        """Also chooses the targets. When a study goes on, only those without a run are profiled again."""
        progress = self._journal.progress
        if (profile := progress.profile) is None or progress.chosen is None:
            profile = self._profile_of(self._settings.only)
            self._journal.update(
                profile=profile, chosen=[x.name for x in targets_to_search(profile, self._settings.only)]
            )
        elif names := [target.name for target in self._undecided(profile) if target.name not in progress.searches]:
            self._bench.profile(names, as_on_a_gpu=self._bench.device.kind == "cuda")
        return profile

    def _undecided(self, profile: WorkloadProfile) -> list[WorkloadTarget]:
        left = {*(self._journal.progress.chosen or ())} - {each.target for each in self._journal.progress.decisions}
        return [target for target in profile.targets if target.name in left]

    def _exports_in_trials(self) -> dict[str, KernelExport]:
        progress = self._journal.progress
        names = {name for trial in progress.trials if not trial.is_out for name in trial.plan.kernels}
        exports = {}
        for target, attempt in [(x.target, x.attempt) for x in progress.decisions if x.attempt and x.target in names]:
            try:
                exports[target] = export_kernel(self._backend.judged_kernel(attempt), ExportOptions(), target)
            except ProblemError as error:
                if error.code != "refuted":
                    raise
        return exports

    def _hold(self, contest: Contest) -> None:
        """The quick plans come first, since they cost seconds, and kernels are then judged inside their graphs."""
        device, survey = self._bench.device.kind, self._bench.survey
        quick = quick_plans(device, survey)

        def plans(*, is_bound_by_launching: bool) -> list[Plan]:
            compiled = compiled_plans(device, survey, is_bound_by_launching=is_bound_by_launching)
            return [x for x in quick + compiled * (not self._settings.eager_only) if not contest.standings.has_tried(x)]

        with ThreadPoolExecutor(1) as beside:
            checking = None
            if self._bench.room_for_compiling > 1 and not survey.obstacle:  # Then these need not wait for the profile.
                checking = beside.submit(self._bench.require_checkable)
                for plan in plans(is_bound_by_launching=False):
                    contest.prepare(plan)
            outline = self._outline(contest)
            untried = plans(is_bound_by_launching=outline.bound_by == "launching")
            self._announce(outline, untried)
            if checking:
                if self._journal.progress.trials:  # To take them up may need the checking process.
                    checking.result()
                self._enter(contest, untried)
                with contest.racing_beside(after=checking):
                    targets = self._choose_targets(checking.result)
                    self._record_first(targets)
            else:
                targets = self._choose_targets(self._bench.require_checkable)
                self._enter(contest, untried)
                with contest.racing_beside():
                    self._record_first(targets)
        contest.race_prepared(until=quick)
        self._search_targets(contest, targets)
        self._bench.end_recording()
        contest.compile_around_kernels()
        contest.race_prepared(until=None)
        contest.conclude()

    def _outline(self, contest: Contest) -> WorkloadProfile:
        """The profile, or enough of it to race plans and to tell the user what is to come."""
        if (profile := self._journal.progress.profile) is None or self._journal.progress.chosen is None:
            self._journal.update(profile=(profile := self._profile_of(self._settings.only, is_outline=True)))
        if self._journal.progress.plan is None:
            with self._journal.at_once():
                self._journal.update(plan=Plan().name)
                contest.standings.note_eager(profile.seconds)
        return profile

    def _enter(self, contest: Contest, plans: list[Plan]) -> None:
        contest.take_up(self._exports_in_trials())
        for plan in plans:
            contest.prepare(plan)

    def _choose_targets(self, require_checkable: Callable[[], None]) -> list[WorkloadTarget]:
        self._free_the_profile(targets := self._undecided(self._profile()))
        self._journal.step("testing that a faster model could be checked")
        require_checkable()
        return targets

    def _record_first(self, targets: list[WorkloadTarget]) -> None:
        for first in self._to_record(targets)[:1]:
            self._recorder.failure_of(first.name)

    def _free_the_profile(self, targets: list[WorkloadTarget]) -> None:
        """Its process holds a copy of the model. With room for that, a target is recorded when its turn comes."""
        if not ((wanted := self._to_record(targets)) and self._bench.spare_copies):
            for target in wanted:
                self._recorder.failure_of(target.name)
            self._bench.end_recording()

    def _to_record(self, targets: list[WorkloadTarget]) -> list[WorkloadTarget]:
        return [x for x in targets if x.name not in self._journal.progress.searches and self._has_a_start(x)]

    def _announce(self, profile: WorkloadProfile, plans: list[Plan]) -> None:
        is_chosen = self._journal.progress.chosen is not None
        searched = self._undecided(profile) if is_chosen else targets_to_search(profile, self._settings.only)
        names = [plan.name for plan in plans] + ["kernels"] * bool(searched)
        compiled = sum(plan.compile_mode is not None for plan in plans)
        compiled += bool(compiled and searched)
        seconds = rough_seconds(self._bench.survey, profile, len(searched), compiled, self._bench.room_for_compiling)
        minutes = math.ceil(min(seconds, self._limit.seconds_left or math.inf) / 60)
        beside = ", and the model's own time" if self._asks_model else ""
        self._journal.announce(f"plans: {'; '.join(names) or 'none'}. That takes about {minutes} min{beside}")

    def _search_targets(self, contest: Contest, waiting: list[WorkloadTarget]) -> None:
        search, earlier = self._for_a_target(contest), self._journal.progress.searches.values()
        budget = StudyBudget.of(search, self._limit.seconds_left, earlier, asks_model=self._asks_model)
        while waiting := self._left_to_gain(contest, waiting):
            self._decide(contest, waiting, budget)
            contest.race_prepared()
            waiting = waiting[1:]

    def _left_to_gain(self, contest: Contest, waiting: list[WorkloadTarget]) -> list[WorkloadTarget]:
        progress = self._journal.progress
        gains = {x.target: x.gain.ratio for x in progress.decisions if x.gain and x.target in contest.kept_kernels}
        kept = [(x, gains[x.name]) for x in (progress.profile.targets if progress.profile else ()) if x.name in gains]
        return left_to_gain(waiting, kept, is_asked_for=bool(self._settings.only))

    @property
    def _endings(self) -> list[Outcome]:
        """Of the runs of the targets that are decided."""
        progress = self._journal.progress
        return [found for x in progress.decisions if x.run and (found := progress.searches[x.target].outcome)]

    def _outcome(self, contest: Contest) -> Outcome:
        if contest.standings.best:
            return Outcome(ending="exhausted", message=contest.standings.summary())
        self._raise_unless_searched([] if self._endings else self._recorder.failures)
        if self._settings.memory_gib and not contest.standings.eager_fits:
            message = f"No plan, nor the plain model, stays within {self._settings.memory_gib:g} GiB."
            return Outcome(ending="refused", message=message)
        if any(each.ending == "stopped" for each in self._endings):
            return Outcome(ending="stopped", message="A search was stopped, and no plan had won.")
        if self._is_library_alone and any(each.ending == "seconds" for each in self._endings):
            return Outcome(ending="seconds", message="The time for kernels was used up, and no plan had won.")
        if contest.is_noisy or any(each.ending == "unmeasured" for each in self._endings):
            message = (
                "Something gave the right outputs, but the machine was too busy to time it. Try again when it is idle."
            )
            return Outcome(ending="unmeasured", message=message)
        return Outcome(ending="exhausted", message="No gain found: no plan made the whole workload clearly faster.")

    def _raise_unless_searched(self, lost_targets: list[str]) -> None:
        """Only a study whose searches reached their ends can say that there is no gain."""
        if failed := next((each for each in self._endings if each.result == "failed"), None):
            raise (ProblemError if failed.ending == "refused" else InfraError)(f"A search failed. {failed.message}")
        if lost_targets:
            raise ProblemError(" ".join(["No module of the workload could be recorded.", *lost_targets]))

    def _for_a_target(self, contest: Contest) -> RunSettings:
        """The library's kernels meet torch.compile once, on the whole. A language model needs it as a time to beat."""
        search, base = self._settings.search, contest.standings.base
        accepted = {*search.options.accept_warnings, *(["folds_weights"] if self._settings.frozen_weights else [])}
        changes = {"accept_warnings": tuple(sorted(accepted)), "baselines": ("eager",)}
        changes |= {"rank": "device"} if base and base.plan.cuda_graphs else {}  # A replay has no host time.
        against_compile = self._asks_model and not self._settings.eager_only
        return search.model_copy(
            update={"options": search.options.model_copy(update=changes), "against_compile": against_compile}
        )

    def _decide(self, contest: Contest, waiting: list[WorkloadTarget], budget: StudyBudget) -> None:
        """About the first target that waits."""
        target = waiting[0]
        decision = Decision(target=target.name, class_name=target.class_name, reason="The limits were used up.")
        if not self._has_a_start(target):
            reason = "No starter suits it. A model could write one: see --model."
            return self._journal.decide(decision.model_copy(update={"reason": reason}))
        if earlier := self._journal.progress.searches.get(target.name):
            budget.refund(earlier)
        if (settings := budget.portion(waiting)) is None:
            return self._journal.decide(decision)
        if not earlier and (failure := self._recorder.failure_of(target.name)):
            return self._journal.decide(decision.model_copy(update={"reason": failure}))
        if not any(map(self._has_a_start, waiting[1:])):
            self._bench.end_recording()
        if winner := self._remembered(target):
            self._journal.announce(f"{target.name}: trying the kernel for {winner.problem}, of the same structure")
            settings = settings.model_copy(update={"start_from": winner.source})
        if self._is_library_alone and not settings.attempts:  # Each setting of a knob costs a verdict of a minute.
            settings = settings.model_copy(update={"attempts": bool(target.operators) + bool(winner)})
        self._journal.step(f"searching for a kernel for {target.name}")
        with contest.racing_beside():
            budget.charge(search := self._search(target, settings))
        run, outcome = search.run, search.outcome
        assert outcome
        decision = decision.model_copy(update={"run": run, "reason": outcome.message})
        if outcome.best is None:
            return self._journal.decide(decision)
        self._journal.step(f"measuring the whole workload with the kernel for {target.name}")
        judged = self._backend.judged_kernel(outcome.best)
        facts = {"attempt": outcome.best, "alone": (judged.verdict.speedup or {})["eager"]}
        return contest.consider(decision.model_copy(update=facts), export_kernel(judged, ExportOptions(), target.name))

    def _has_a_start(self, target: WorkloadTarget) -> bool:
        """Whether anything would propose a kernel for it."""
        is_begun = target.name in self._journal.progress.searches
        return not self._is_library_alone or is_begun or bool(target.operators or self._remembered(target))

    def _remembered(self, target: WorkloadTarget) -> Winner | None:
        """A kernel from an earlier study, for a module of the same structure. The judge tells whether it suits."""
        search = self._settings.search
        if not search.memory or search.start_from is not None or not target.structures:
            return None
        return next(iter(self._backend.winners_by_structure(target.structures, self._bench.device.kind)), None)

    def _search(self, target: WorkloadTarget, settings: RunSettings) -> TargetSearch:
        """The run is on record before it spends anything, so a study that is killed never starts a second."""
        journal, name = self._journal, target.name
        search = journal.progress.searches.get(name) or TargetSearch(
            run=self._backend.create_run(self._recorder.problem_of(name), settings)
        )
        journal.update(run=search.run, searches=journal.progress.searches | {name: search})
        search = self._backend.search(search.run, settings, journal.stop)
        journal.update(run=None, searches=journal.progress.searches | {name: search})
        if journal.stop.is_set():
            raise Cancelled
        if search.outcome and search.outcome.result == "failed":
            journal.note(f"The search for {name} failed. {search.outcome.message}")
        return search
