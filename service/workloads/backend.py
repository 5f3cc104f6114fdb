"""Gives studies their records and their judge, and makes a stored study's package again."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kernelloop.errors import Refused

from ...agent.history import History
from ...agent.ledger import Outcome, Winner
from ...agent.run.loop import run_loop
from ...agent.settings import RunSettings
from ...optimizer.bench.bench import WorkloadBench
from ...optimizer.bench.protocol import Bench
from ...optimizer.packaging.kernel_export import ExportOptions, JudgedKernel, export_kernel
from ...optimizer.packaging.package import study_package
from ...optimizer.records import Study, StudyProgress, TargetSearch
from ...optimizer.study import StudySite
from ...problems.spec import Problem
from ...sandbox.options import Options
from ..gateway import Gateway
from ..ledger import all_entries
from ..library.exporting import judged_kernel


class GatewayBackend:
    """For a study whose workload and searches run in this process."""

    def __init__(self, gateway: Gateway, site: StudySite) -> None:
        self._gateway, self._site = gateway, site

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        return self._gateway.studies.save(study_id, progress)

    def open_bench(
        self, workload: Problem, options: Options, stop: threading.Event, on_wait: Callable[[], None]
    ) -> Bench[Any]:
        return WorkloadBench(workload, options, self._site.own_folder, self._site.readable, stop, on_wait)

    def problem_id(self, problem: Problem) -> str:
        return self._gateway.problem_id(problem)

    def winners_by_structure(self, structures: Sequence[str], device_kind: str) -> list[Winner]:
        return self._gateway.winners_by_structure(structures, device_kind)

    def create_run(self, problem: Problem, settings: RunSettings) -> str:
        return self._gateway.runs.create(self.problem_id(problem), settings).id

    def search(self, run_id: str, settings: RunSettings, stop: threading.Event) -> TargetSearch:
        ledger = self._gateway.resume_run(run_id, settings)
        with self._site.watch(ledger) as observer:
            outcome = run_loop(ledger, stop=stop, host=self._site.host, observer=observer)
        return self.searched(run_id, outcome)

    def searched(self, run_id: str, outcome: Outcome) -> TargetSearch:
        run = History(all_entries(self._gateway.runs, run_id))
        spent = {"attempts": len(run.tries), "tokens": run.tokens, "dollars": run.dollars}
        return TargetSearch(run=run_id, outcome=outcome, **spent)

    def judged_kernel(self, attempt: str) -> JudgedKernel:
        return _judged(self._gateway, attempt)


def find_study(gateway: Gateway, reference: str) -> Study | None:
    with suppress(Refused):
        return gateway.studies.get(reference) if reference.isascii() and reference.isalnum() else None
    return None


def package_of(
    gateway: Gateway, study: Study, folder_name: str, options: ExportOptions | None = None
) -> dict[str, bytes]:
    """The files that were measured, made again from the database."""
    options = options or ExportOptions()
    exports = [export_kernel(_judged(gateway, x.attempt or ""), options, x.target) for x in study.progress.kept]
    return study_package(study, exports, folder_name)


def _judged(gateway: Gateway, attempt: str) -> JudgedKernel:
    return judged_kernel(gateway, gateway.get(attempt, source=True))
