"""One study from start to end: profile, search each target that is worth it, keep what pays, and measure the whole."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from kernelloop.errors import Cancelled, KernelloopError, ProblemError, Refused

from ...agent.export.model import model_files, model_readme
from ...agent.history import History
from ...agent.ledger import Ledger, Outcome, ending_for
from ...agent.run.loop import run_loop
from ...agent.run.observer import Observer
from ...agent.settings import HostSettings, RunSettings
from ...agent.starters.library import library_starters
from ...problems.formats.captured.format import CAPTURE_MANIFEST, recording_of
from ...problems.source.catalog import resolve_problem
from ...problems.spec import Problem
from ...sandbox.host.workloads import WorkloadBench
from ...sandbox.options import Risk
from ...sandbox.workload.report import WorkloadTarget
from ..gateway import Gateway
from ..library.exporting import files_of
from ..records.runs import Run
from ..records.studies import Decision, Study
from .budget import StudyBudget, is_left_to_gain, targets_to_search
from .journal import StudyJournal
from .selection import Selection

log = logging.getLogger(__name__)

_SHARE_WORTH_COMPILING = 0.1


@dataclass(frozen=True)
class StudySite:
    """What only the owner of the machine may choose. Never stored, and never taken from a request."""

    own_folder: Path | None = None
    readable: Sequence[Path] = ()
    targets_folder: Path | None = None
    """Where the targets' problems stay. Without one, they are stored in the database."""
    host: HostSettings = field(default_factory=HostSettings)
    on_step: Callable[[str], None] = lambda _: None
    watch: Callable[[Ledger], AbstractContextManager[Observer]] = lambda _: nullcontext(Observer())


def carry_out(gateway: Gateway, study: Study, workload: Problem, site: StudySite, stop: threading.Event) -> Study:
    """Faults become its outcome too."""
    journal, start = StudyJournal(gateway.studies, study, stop, site.on_step), time.monotonic()
    try:
        with closing(
            WorkloadBench(workload, study.settings.search.options, site.own_folder, site.readable, stop)
        ) as bench:
            outcome = Outcome(ending="exhausted", message=_Studying(gateway, journal, bench, site).run())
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


def find_study(gateway: Gateway, reference: str) -> Study | None:
    with suppress(Refused):
        return gateway.studies.get(reference) if reference.isascii() and reference.isalnum() else None
    return None


def package_of(gateway: Gateway, study: Study, package: str) -> dict[str, bytes]:
    """The files that were measured, made again from the database."""
    if study.progress.end_to_end is None:
        raise ProblemError(f"Study {study.id} has found no gain, so there is nothing to export.", "no_gain")
    exports = {each.target: _export_of(gateway, each) for each in study.progress.kept}
    files = model_files(exports, cuda_graphs=study.progress.cuda_graphs is not None)
    return files | {"README.md": model_readme(package, study=study)}


def _export_of(gateway: Gateway, decision: Decision) -> dict[str, bytes]:
    return files_of(gateway, gateway.get(decision.attempt or "", source=True), decision.target)


class _Studying:
    def __init__(self, gateway: Gateway, journal: StudyJournal, bench: WorkloadBench, site: StudySite) -> None:
        self._gateway, self._journal, self._bench, self._site = gateway, journal, bench, site
        self._settings, self._workload = journal.study.settings, journal.study.workload
        self._asks_model = self._settings.search.model is not None or site.host.command is not None
        self._selection = Selection(bench, journal)

    def run(self) -> str:
        self._journal.step("profiling the workload, and recording its targets")
        profile = self._bench.profile(folder := self._bench.folder / "targets", self._settings.only)
        self._journal.update(profile=profile.model_copy(update={"targets": [*map(self._placed, profile.targets)]}))
        waiting = targets_to_search(profile, self._settings.only)
        if not self._settings.optimize:
            return f"A run takes {profile.seconds:.3g} s, and is bound by {profile.bound_by}."
        budget = StudyBudget.of(self._for_a_model(self._settings.search), asks_model=self._asks_model)
        while waiting:
            decision = self._decide(waiting, self._problem_in(folder / waiting[0].name), budget)
            self._journal.update(decisions=[*self._journal.progress.decisions, decision])
            self._site.on_step(f"{decision.target}: {decision.reason}")
            kept, is_asked_for = self._journal.progress.kept, bool(self._settings.only)
            waiting = [each for each in waiting[1:] if is_left_to_gain(each, kept, is_asked_for=is_asked_for)]
        return self._selection.conclude()

    def _placed(self, target: WorkloadTarget) -> WorkloadTarget:
        """With its problem where it outlasts the study. A search stores those that it works on."""
        if not target.problem or self._settings.optimize:
            return target.model_copy(update={"problem": ""})
        if self._site.targets_folder is None:
            return target.model_copy(
                update={"problem": self._gateway.problem_id(self._problem_in(Path(target.problem)))}
            )
        kept = self._site.targets_folder.absolute() / target.name
        if (kept / CAPTURE_MANIFEST).is_file():
            shutil.rmtree(kept)
        elif kept.exists():
            raise ProblemError(f"{kept} exists, and is not an earlier target. Choose another folder with --out.")
        shutil.copytree(target.problem, kept)
        return target.model_copy(update={"problem": str(kept)})

    def _problem_in(self, folder: Path) -> Problem:
        return resolve_problem(str(folder)).model_copy(update={"name": f"{self._workload[:100]}/{folder.name[:90]}"})

    def _for_a_model(self, search: RunSettings) -> RunSettings:
        """A kernel that could not be used is sent back. torch.compile is timed once, on the whole."""
        allowed = ["folds_weights"] if self._settings.frozen_weights else []
        changes = {"refuse_warnings": tuple(x for x in get_args(Risk) if x not in allowed), "baselines": ("eager",)}
        return search.model_copy(update={"options": search.options.model_copy(update=changes)})

    def _decide(self, waiting: list[WorkloadTarget], problem: Problem, budget: StudyBudget) -> Decision:
        target = waiting[0]
        decision = Decision(target=target.name, class_name=target.class_name, reason="The limits were used up.")
        if not self._has_proposer(target, problem):
            return decision.model_copy(update={"reason": "No starter suits it. A model could write one: see --model."})
        if (settings := budget.portion(waiting)) is None:
            return decision
        self._journal.step(f"searching for a kernel for {target.name}")
        run = self._search(problem, settings, budget)
        decision = decision.model_copy(update={"run": run.id, "reason": run.outcome.message if run.outcome else ""})
        if run.winner is None:
            return decision
        self._journal.step(f"measuring the whole workload with the kernel for {target.name}")
        decision = decision.model_copy(update={"attempt": run.winner.id, "alone": run.winner.speedup_by("call")})
        return self._selection.consider(decision, _export_of(self._gateway, decision))

    def _has_proposer(self, target: WorkloadTarget, problem: Problem) -> bool:
        recording = recording_of(problem) or {}
        is_worth_compiling = not recording.get("takes_objects") and target.share >= _SHARE_WORTH_COMPILING
        is_asked_for = self._asks_model or self._settings.search.start_from is not None or self._settings.only
        return bool(is_asked_for or is_worth_compiling or library_starters(problem, self._bench.device.kind))

    def _search(self, problem: Problem, settings: RunSettings, budget: StudyBudget) -> Run:
        gateway, stop = self._gateway, self._journal.stop
        earlier = gateway.latest_run(problem) if self._settings.resume else None
        ledger = gateway.resume_run(earlier, settings) if earlier else gateway.start_run(problem, settings)
        with self._site.watch(ledger) as observer:
            outcome = run_loop(ledger, stop=stop, host=self._site.host, observer=observer)
        if stop.is_set():
            raise Cancelled
        if outcome.result == "failed":
            self._journal.note(f"{problem.name}: {outcome.message}")
        budget.charge(run := gateway.runs.get(ledger.run_id), len(History(ledger.entries()).tries))
        return run
