"""A Python file with `Model`, `get_inputs` and `get_init_inputs`."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...spec import Problem, ProblemSettings
from ..base import ProblemFormat
from ..files import ProblemFiles

if TYPE_CHECKING:
    from ...task import Task


class KernelBenchFormat(ProblemFormat):
    name = "kernelbench"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        found.require("Model", "get_inputs", "get_init_inputs")
        # One name for the entry, so that equal problems have equal digests.
        return Problem(name=found.name, format=self.name, files=found.with_imports("problem.py"))

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from .task import KernelBenchTask

        return KernelBenchTask(folder / problem.entry, settings)
