"""Turns a problem of any format into a `Task`."""

from pathlib import Path

from ..spec import Problem, ProblemSettings
from ..task import Task
from .backward import BackwardTask
from .modules import import_from
from .table import format_of


def load_task(problem: Problem, folder: Path, settings: ProblemSettings) -> Task:
    """`folder` holds the problem's files. This runs them, so only judges and runners call it."""
    import_from(folder)
    form = format_of(problem)
    task = form.load_task(problem, folder, settings)
    return BackwardTask(task) if form.has_gradients(problem, settings) else task
