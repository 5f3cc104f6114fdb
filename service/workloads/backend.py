"""Gives studies their records and their judge, and makes a stored study's package again."""

from contextlib import suppress
from dataclasses import dataclass

from kernelloop.errors import Refused

from ...agent.ledger import Ledger
from ...agent.settings import RunSettings
from ...optimizer.packaging.kernel_export import ExportOptions, JudgedKernel, export_kernel
from ...optimizer.packaging.package import study_package
from ...optimizer.records import Study, StudyProgress
from ...problems.spec import Problem
from ..gateway import Gateway
from ..library.exporting import judged_kernel


@dataclass(frozen=True)
class GatewayBackend:
    gateway: Gateway

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        return self.gateway.studies.save(study_id, progress)

    def problem_id(self, problem: Problem) -> str:
        return self.gateway.problem_id(problem)

    def open_run(self, problem: Problem, settings: RunSettings, *, resume: bool) -> Ledger:
        earlier = self.gateway.latest_run(problem) if resume else None
        return self.gateway.resume_run(earlier, settings) if earlier else self.gateway.start_run(problem, settings)

    def judged_kernel(self, attempt: str) -> JudgedKernel:
        return judged_kernel(self.gateway, self.gateway.get(attempt, source=True))


def find_study(gateway: Gateway, reference: str) -> Study | None:
    with suppress(Refused):
        return gateway.studies.get(reference) if reference.isascii() and reference.isalnum() else None
    return None


def package_of(
    gateway: Gateway, study: Study, folder_name: str, options: ExportOptions | None = None
) -> dict[str, bytes]:
    """The files that were measured, made again from the database."""
    backend, options = GatewayBackend(gateway), options or ExportOptions()
    exports = [export_kernel(backend.judged_kernel(x.attempt or ""), options, x.target) for x in study.progress.kept]
    return study_package(study, exports, folder_name)
