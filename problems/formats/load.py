"""Turns a problem of any format into a `Task`."""

from pathlib import Path

from ..spec import Problem, ProblemSettings
from ..task import Task
from .backward import BackwardTask
from .captured.task import CapturedTask
from .gpumode.task import GpuModeTask
from .kernelbench.task import KernelBenchTask
from .modules import import_from
from .sakana.configurations import robust_configurations
from .sakana.task import RobustTask, SakanaTask

_BACKWARD_ENTRY = "func_backward.py"


def load_task(problem: Problem, folder: Path, settings: ProblemSettings) -> Task:
    """`folder` holds the problem's files. This runs them, so only judges and runners call it."""
    import_from(folder)
    entry = _BACKWARD_ENTRY if settings.backward and _BACKWARD_ENTRY in problem.files else problem.entry
    match problem.format:
        case "kernelbench":
            task = KernelBenchTask(folder / entry, settings)
        case "sakana":
            task = SakanaTask(folder / entry, settings)
        case "robust_kbench":
            task = RobustTask(folder / entry, settings, robust_configurations(problem.files, entry))
        case "gpumode":
            task = GpuModeTask(folder, settings)
        case "captured":
            task = CapturedTask(folder / entry, settings)
    return BackwardTask(task) if settings.backward or entry == _BACKWARD_ENTRY else task
