"""A user's whole model, and typical work for it. It is never judged itself: its targets are."""

from pathlib import Path
from typing import NoReturn

from kernelloop.errors import ProblemError

from ..spec import Problem, ProblemSettings
from .base import ProblemFormat
from .files import ProblemFiles

ALIAS = "workload_file"
"""The name of its module, where that of its file is taken or cannot be imported."""


class WorkloadFormat(ProblemFormat):
    name = "workload"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        if "get_model" not in found.names or "get_inputs" in found.names:
            return None
        if "run" not in found.names:
            raise ProblemError(
                f"{found.entry} has get_model(), but no run(model) that does the work.", "missing_function"
            )
        # Under its own name, which is that of the module that its classes are saved with.
        return Problem(name=found.name, format=self.name, entry=found.entry, files=found.with_imports(found.entry))

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> NoReturn:
        message = (
            f"{problem.name} is a workload. `kernelloop profile` makes problems of it, and `optimize` takes it whole."
        )
        raise ProblemError(message, "is_workload")
