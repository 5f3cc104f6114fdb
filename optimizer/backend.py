"""What a study needs of the service that stores it and judges its kernels."""

from typing import Protocol

from ..agent.ledger import Ledger
from ..agent.settings import RunSettings
from ..problems.spec import Problem
from .packaging.kernel_export import JudgedKernel
from .records import Study, StudyProgress


class StudyBackend(Protocol):
    def save(self, study_id: str, progress: StudyProgress) -> Study: ...

    def problem_id(self, problem: Problem) -> str:
        """Stores it."""
        ...

    def open_run(self, problem: Problem, settings: RunSettings, *, resume: bool) -> Ledger:
        """With `resume`, the problem's latest run, if it has one."""
        ...

    def judged_kernel(self, attempt: str) -> JudgedKernel: ...
