"""Turns a problem of any format into a `Task`."""

from pathlib import Path

from ..errors import ProblemError
from ..spec import Problem, ProblemSettings
from ..task import Task
from .kernelbench import KernelBenchTask


def load_task(problem: Problem, folder: Path, settings: ProblemSettings) -> Task:
    """`folder` holds the problem's files. This runs them, so only judges and runners call it."""
    if problem.format != "kernelbench":
        raise ProblemError(f"The {problem.format} format cannot be loaded.")
    return KernelBenchTask(folder / problem.entry, settings)
