"""One study from start to end: profile, search each target that is worth it, keep what pays, and measure the whole."""

import logging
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
from ..problems.formats.captured.format import recording_of
from ..problems.source.catalog import resolve_problem
from ..problems.spec import Problem
from .backend import StudyBackend
from .bench.bench import WorkloadBench
from .budget import StudyBudget, is_left_to_gain, targets_to_search
from .journal import StudyJournal
from .packaging.kernel_export import ExportOptions, export_kernel
from .records import Decision, Study
from .selection import Selection
from .workload.report import WorkloadTarget

log = logging.getLogger(__name__)

_SHARE_WORTH_COMPILING = 0.1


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
    watch: Callable[[Ledger], AbstractContextManager[Observer]] = lambda _: nullcontext(Observer())


def carry_out(backend: StudyBackend, study: Study, workload: Problem, site: StudySite, stop: threading.Event) -> Study:
    """Run a study to its end. An error is recorded as its outcome, not raised."""
    journal, start = StudyJournal(backend, study, stop, site.on_step), time.monotonic()
    options = study.settings.search.options
    try:
        bench = WorkloadBench(
            workload, options, site.own_folder, site.readable, stop, journal.waiting_for_device, site.models
        )
        with closing(bench):
            outcome = Outcome(ending="exhausted", message=_Studying(backend, journal, bench, site).run())
    except Cancelled:
        outcome = Outcome(ending="stopped", message="It was stopped. Its runs can be resumed.")
    except KernelloopError as error:
        outcome = Outcome(ending=ending_for(error.owner), message=str(error))
    except Exception as error:
        log.debug("Study %s failed", study.id, exc_info=True)
        outcome = Outcome(ending="error", message=f"The study failed. {type(error).__name__}: {error}")
    if journal.progress.end_to_end is None:
        journal.update(decisions=[each.model_copy(update={"kept": False}) for each in journal.progress.decisions])
    journal.update(step="done", outcome=outcome.model_copy(update={"seconds": time.monotonic() - start}))
    return journal.close()


class _Studying:
    def __init__(self, backend: StudyBackend, journal: StudyJournal, bench: WorkloadBench, site: StudySite) -> None:
        self._backend, self._journal, self._bench, self._site = backend, journal, bench, site
        self._settings, self._workload = journal.study.settings, journal.study.workload
        self._asks_model = self._settings.search.model is not None or site.host.command is not None
        self._selection = Selection(bench, journal)
        self._searches: list[Outcome] = []

    def run(self) -> str:
        self._journal.step("profiling the workload, and recording its targets")
        profile = self._bench.profile(folder := self._bench.folder / "targets", self._settings.only)
        self._journal.update(profile=profile.model_copy(update={"targets": [*map(self._placed, profile.targets)]}))
        waiting = targets_to_search(profile, self._settings.only)
        if not self._settings.optimize:
            return f"A run takes {profile.seconds:.3g} s, and is bound by {profile.bound_by}."
        self._journal.step("testing that a faster model could be checked")
        self._bench.require_checkable()
        budget = StudyBudget.of(self._for_a_model(self._settings.search), asks_model=self._asks_model)
        while waiting:
            decision = self._decide(waiting, self._problem_in(folder / waiting[0].name), budget)
            self._journal.update(decisions=[*self._journal.progress.decisions, decision])
            self._site.on_step(f"{decision.target}: {decision.reason}")
            kept, is_asked_for = self._journal.progress.kept, bool(self._settings.only)
            waiting = [each for each in waiting[1:] if is_left_to_gain(each, kept, is_asked_for=is_asked_for)]
        message = self._selection.conclude()
        if self._journal.progress.end_to_end is None:
            self._raise_unless_searched(profile.notes if not profile.targets else [])
        return message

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

    def _decide(self, waiting: list[WorkloadTarget], problem: Problem, budget: StudyBudget) -> Decision:
        target = waiting[0]
        decision = Decision(target=target.name, class_name=target.class_name, reason="The limits were used up.")
        if not self._has_proposer(target, problem):
            return decision.model_copy(update={"reason": "No starter suits it. A model could write one: see --model."})
        if (settings := budget.portion(waiting)) is None:
            return decision
        self._journal.step(f"searching for a kernel for {target.name}")
        run, outcome = self._search(problem, settings, budget)
        decision = decision.model_copy(update={"run": run, "reason": outcome.message})
        if outcome.best is None:
            return decision
        self._journal.step(f"measuring the whole workload with the kernel for {target.name}")
        judged = self._backend.judged_kernel(outcome.best)
        decision = decision.model_copy(
            update={"attempt": outcome.best, "alone": (judged.verdict.speedup or {})["eager"]}
        )
        return self._selection.consider(decision, export_kernel(judged, ExportOptions(), target.name))

    def _has_proposer(self, target: WorkloadTarget, problem: Problem) -> bool:
        recording = recording_of(problem) or {}
        is_worth_compiling = not recording.get("takes_objects") and target.share >= _SHARE_WORTH_COMPILING
        is_asked_for = self._asks_model or self._settings.search.start_from is not None or self._settings.only
        return bool(is_asked_for or is_worth_compiling or library_starters(problem, self._bench.device.kind))

    def _search(self, problem: Problem, settings: RunSettings, budget: StudyBudget) -> tuple[str, Outcome]:
        """Returns the run's id too."""
        ledger, stop = self._backend.open_run(problem, settings, resume=self._settings.resume), self._journal.stop
        with self._site.watch(ledger) as observer:
            outcome = run_loop(ledger, stop=stop, host=self._site.host, observer=observer)
        if stop.is_set():
            raise Cancelled
        if outcome.result == "failed":
            self._journal.note(f"{problem.name}: {outcome.message}")
        budget.charge(History(ledger.entries()), outcome.seconds)
        self._searches.append(outcome)
        return ledger.run_id, outcome
