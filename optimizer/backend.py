"""What a study needs of the service that stores it, runs its workload and searches for its kernels."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..agent.ledger import Winner
from ..agent.settings import RunSettings
from ..problems.spec import Problem
from ..sandbox.options import Options
from .bench.protocol import Bench
from .packaging.kernel_export import JudgedKernel
from .records import Study, StudyProgress, TargetSearch


class StudyBackend(Protocol):
    def save(self, study_id: str, progress: StudyProgress) -> Study: ...

    def open_bench(
        self, workload: Problem, options: Options, stop: threading.Event, on_wait: Callable[[], None]
    ) -> Bench[Any]:
        """`on_wait` is called while the bench waits for its device."""
        ...

    def problem_id(self, problem: Problem) -> str:
        """Stores it."""
        ...

    def winners_by_structure(self, structures: Sequence[str], device_kind: str) -> list[Winner]:
        """The user's earlier kernels for modules that compute the same, best first."""
        ...

    def create_run(self, problem: Problem, settings: RunSettings) -> str:
        """Record a run and return its id. Nothing is spent until `search`."""
        ...

    def search(self, run_id: str, settings: RunSettings, stop: threading.Event) -> TargetSearch:
        """Take a run from wherever it stands to its end."""
        ...

    def judged_kernel(self, attempt: str) -> JudgedKernel: ...
