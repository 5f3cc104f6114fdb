"""One study from start to end: profile, search for kernels while plans compile, race them, and ship the best."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from kernelloop.errors import Cancelled, InfraError, KernelloopError, ProblemError
from kernelloop.folders import FolderInUse, files_under, free_name, write_folder

from ..agent.history import History
from ..agent.ledger import Ledger, Outcome, ending_for
from ..agent.proposers.library_starters import library_starters
from ..agent.run.loop import run_loop
from ..agent.run.observer import Observer
from ..agent.settings import HostSettings, RunSettings
from ..problems.source.catalog import resolve_problem
from ..problems.spec import Problem
from .backend import StudyBackend
from .bench.bench import WorkloadBench
from .budget import StudyBudget, is_left_to_gain, rough_seconds, targets_to_search
from .contest import Contest
from .journal import StudyJournal
from .packaging.kernel_export import ExportOptions, export_kernel
from .plans import Plan, compiled_plans, quick_plan
from .records import Decision, Study
from .workload.report import WorkloadProfile, WorkloadTarget

log = logging.getLogger(__name__)

_LAST_SECONDS = 4.0
"""Of `--seconds`, for starting and ending the command and its processes."""


@dataclass(frozen=True)
class StudySite:
    """What only the owner of the machine may choose. Never stored, and never taken from a request."""

    own_folder: Path | None = None
    readable: Sequence[Path] = ()
    models: Sequence[str] | None = None
    """The only Hugging Face models that the workload may read. None, for the owner's own, is all of them."""
    targets_folder: Path | None = None
    """Where the targets' problems stay. Without one, they are stored in the database."""
    host: HostSettings = field(default_factory=HostSettings)
    on_step: Callable[[str], None] = lambda _: None
    on_best: Callable[[Study], None] = lambda _: None
    """Called whenever another plan leads, or none does any longer."""
    watch: Callable[[Ledger], AbstractContextManager[Observer]] = lambda _: nullcontext(Observer())


def carry_out(backend: StudyBackend, study: Study, workload: Problem, site: StudySite, stop: threading.Event) -> Study:
    """Run a study to its end. An error is recorded as its outcome, not raised."""
    journal, start = StudyJournal(backend, study, stop, site.on_step), time.monotonic()
    options, limit = study.settings.search.options, _TimeLimit(study.settings.search.seconds, stop)
    try:
        bench = WorkloadBench(
            workload, options, site.own_folder, site.readable, stop, journal.waiting_for_device, site.models
        )
        with closing(bench):
            outcome = _Studying(backend, journal, bench, site, limit).run()
    except Cancelled:
        outcome = _cut_short(limit, "No plan had won yet.")
    except KernelloopError as error:
        outcome = Outcome(ending=ending_for(error.owner), message=str(error))
    except Exception as error:
        log.debug("Study %s failed", study.id, exc_info=True)
        outcome = Outcome(ending="error", message=f"The study failed. {type(error).__name__}: {error}")
    limit.close()
    journal.update(step="done", outcome=outcome.model_copy(update={"seconds": time.monotonic() - start}))
    return journal.close()


class _TimeLimit:
    """Stops the study when its seconds are used up."""

    def __init__(self, seconds: float | None, stop: threading.Event) -> None:
        self.is_reached, self._stop = False, stop
        self._end = seconds and time.monotonic() + max(seconds - _LAST_SECONDS, 0.8 * seconds)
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
    return Outcome(ending="stopped", message=f"It was stopped. {result} --resume takes up its searches.")


class _Studying:
    def __init__(
        self, backend: StudyBackend, journal: StudyJournal, bench: WorkloadBench, site: StudySite, limit: _TimeLimit
    ) -> None:
        self._backend, self._journal, self._bench, self._site, self._limit = backend, journal, bench, site, limit
        self._settings, self._workload = journal.study.settings, journal.study.workload
        self._asks_model = self._settings.search.model is not None or site.host.command is not None
        self._targets, self._searches = bench.folder / "targets", list[Outcome]()

    def run(self) -> Outcome:
        self._journal.step("profiling the workload, and recording its targets")
        profile = self._bench.profile(
            self._targets, self._settings.only, fixed_caches=self._bench.device.kind == "cuda"
        )
        self._journal.update(profile=profile.model_copy(update={"targets": [*map(self._placed, profile.targets)]}))
        if profile.training and (self._settings.only or self._asks_model or self._settings.search.start_from):
            raise ProblemError("No kernel is sought for a workload that trains. Leave out --only, --model and --from.")
        if self._settings.memory_gib and not profile.training:
            raise ProblemError("--memory-gib is for a workload that trains.", "bad_option")
        targets = [] if profile.training else targets_to_search(profile, self._settings.only)
        if not self._settings.optimize:
            message = f"A run takes {profile.seconds:.3g} s, and is bound by {profile.bound_by}."
            return Outcome(ending="exhausted", message=message)
        contest, unfinished = Contest(self._bench, self._journal, self._site.on_best), "The study failed first."
        try:
            self._hold(contest, profile, targets)
        except Cancelled:
            unfinished = "The time was used up first." if self._limit.is_reached else "The study was stopped first."
            standings = contest.standings
            return _cut_short(self._limit, standings.summary() if standings.best else "No plan had won yet.")
        finally:
            contest.close(unfinished)
        return self._outcome(contest, profile)

    def _hold(self, contest: Contest, profile: WorkloadProfile, targets: list[WorkloadTarget]) -> None:
        """The quick plan comes first, since it costs seconds, and kernels are then judged inside its graphs."""
        device, survey = self._bench.device.kind, self._bench.survey
        quick = quick_plan(device, survey)
        compiled = compiled_plans(device, survey, is_bound_by_launching=profile.bound_by == "launching")
        compiled = [] if self._settings.eager_only else compiled
        self._announce(profile, [*filter(None, [quick]), *compiled], targets)
        self._journal.update(plan=Plan().name)
        contest.standings.note_eager(profile.seconds)
        self._journal.step("testing that a faster model could be checked")
        self._bench.require_checkable()
        for plan in compiled:
            contest.compile_later(plan)
        if quick:
            contest.try_at_once(quick)
        self._search_targets(contest, targets)
        if compiled:
            contest.compile_around_kernels()
        contest.race_compiled(until_all=True)
        contest.conclude()

    def _announce(self, profile: WorkloadProfile, plans: list[Plan], targets: list[WorkloadTarget]) -> None:
        searched = [x.name for x in targets if self._has_proposer(self._problem_in(self._targets / x.name))]
        names = [plan.name for plan in plans] + ([f"kernels for {', '.join(searched)}"] if searched else [])
        compiled = sum(plan.compile_mode is not None for plan in plans)
        compiled += bool(compiled and searched)
        seconds = rough_seconds(self._bench.survey, profile, len(searched), compiled, self._bench.room_for_compiling)
        minutes = math.ceil(min(seconds, self._limit.seconds_left or math.inf) / 60)
        beside = ", and the model's own time" if self._asks_model else ""
        self._journal.announce(f"plans: {'; '.join(names) or 'none'}. That takes about {minutes} min{beside}")

    def _search_targets(self, contest: Contest, waiting: list[WorkloadTarget]) -> None:
        search = self._for_a_model(self._settings.search)
        budget = StudyBudget.of(search, self._limit.seconds_left, asks_model=self._asks_model)
        while waiting:
            self._decide(contest, waiting, budget)
            contest.race_compiled(until_all=False)
            kept = [each for each in self._journal.progress.decisions if each.target in contest.kept_kernels]
            waiting = [x for x in waiting[1:] if is_left_to_gain(x, kept, is_asked_for=bool(self._settings.only))]

    def _outcome(self, contest: Contest, profile: WorkloadProfile) -> Outcome:
        if contest.standings.best:
            return Outcome(ending="exhausted", message=contest.standings.summary())
        self._raise_unless_searched(profile.notes if not profile.targets else [])
        if self._settings.memory_gib and not contest.standings.eager_fits:
            message = f"No plan, nor the plain model, stays within {self._settings.memory_gib:g} GiB."
            return Outcome(ending="refused", message=message)
        if any(each.ending == "stopped" for each in self._searches):
            return Outcome(ending="stopped", message="A search was stopped, and no plan had won. --resume takes it up.")
        if contest.is_noisy or any(each.ending == "unmeasured" for each in self._searches):
            message = (
                "Something gave the right outputs, but the machine was too busy to time it. Try again when it is idle."
            )
            return Outcome(ending="unmeasured", message=message)
        return Outcome(ending="exhausted", message="No gain found: no plan made the whole workload clearly faster.")

    def _raise_unless_searched(self, lost_targets: list[str]) -> None:
        """Only a study whose searches reached their ends can say that there is no gain."""
        if failed := next((each for each in self._searches if each.result == "failed"), None):
            raise (ProblemError if failed.ending == "refused" else InfraError)(f"A search failed. {failed.message}")
        if lost_targets:
            raise ProblemError(" ".join(["No module of the workload could be recorded.", *lost_targets]))

    def _placed(self, target: WorkloadTarget) -> WorkloadTarget:
        """With its problem where it outlasts the study. A search stores those that it works on."""
        if not target.problem or self._settings.optimize:
            return target.model_copy(update={"problem": ""})
        if self._site.targets_folder is None:
            return target.model_copy(
                update={"problem": self._backend.problem_id(self._problem_in(Path(target.problem)))}
            )
        kept = self._site.targets_folder.absolute() / target.name
        try:
            write_folder(files_under(Path(target.problem)), kept)
        except FolderInUse:
            self._journal.note(f"{kept} holds edits of yours, so the new recording is in {(kept := free_name(kept))}.")
            write_folder(files_under(Path(target.problem)), kept)
        return target.model_copy(update={"problem": str(kept)})

    def _problem_in(self, folder: Path) -> Problem:
        return resolve_problem(str(folder)).model_copy(update={"name": f"{self._workload[:100]}/{folder.name[:90]}"})

    def _for_a_model(self, search: RunSettings) -> RunSettings:
        """torch.compile is timed once, on the whole."""
        accepted = {*search.options.accept_warnings, *(["folds_weights"] if self._settings.frozen_weights else [])}
        changes = {"accept_warnings": tuple(sorted(accepted)), "baselines": ("eager",)}
        return search.model_copy(update={"options": search.options.model_copy(update=changes)})

    def _decide(self, contest: Contest, waiting: list[WorkloadTarget], budget: StudyBudget) -> None:
        """About the first target that waits."""
        target, problem = waiting[0], self._problem_in(self._targets / waiting[0].name)
        decision = Decision(target=target.name, class_name=target.class_name, reason="The limits were used up.")
        if not self._has_proposer(problem):
            reason = "No starter suits it. A model could write one: see --model."
            return self._journal.decide(decision.model_copy(update={"reason": reason}))
        if (settings := budget.portion(waiting)) is None:
            return self._journal.decide(decision)
        self._journal.step(f"searching for a kernel for {target.name}")
        run, outcome = self._search(problem, settings, budget)
        decision = decision.model_copy(update={"run": run, "reason": outcome.message})
        if outcome.best is None:
            return self._journal.decide(decision)
        self._journal.step(f"measuring the whole workload with the kernel for {target.name}")
        judged = self._backend.judged_kernel(outcome.best)
        facts = {"attempt": outcome.best, "alone": (judged.verdict.speedup or {})["eager"]}
        return contest.consider(decision.model_copy(update=facts), export_kernel(judged, ExportOptions(), target.name))

    def _has_proposer(self, problem: Problem) -> bool:
        is_asked_for = self._asks_model or self._settings.search.start_from is not None
        return bool(is_asked_for or library_starters(problem, self._bench.device.kind))

    def _search(self, problem: Problem, settings: RunSettings, budget: StudyBudget) -> tuple[str, Outcome]:
        """Returns the run's id too."""
        ledger, stop = self._backend.open_run(problem, settings, resume=self._settings.resume), self._journal.stop
        self._journal.update(run=ledger.run_id)
        with self._site.watch(ledger) as observer:
            outcome = run_loop(ledger, stop=stop, host=self._site.host, observer=observer)
        self._journal.update(run=None)
        if stop.is_set():
            raise Cancelled
        if outcome.result == "failed":
            self._journal.note(f"{problem.name}: {outcome.message}")
        budget.charge(History(ledger.entries()), outcome.seconds)
        self._searches.append(outcome)
        return ledger.run_id, outcome
