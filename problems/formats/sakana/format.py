"""Sakana's two dialects, whose `Model.forward` takes the function to run."""

import ast
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ...spec import Problem, ProblemSettings
from ...text import is_native
from ..base import ProblemFormat
from ..files import ProblemFiles, python_source
from ..kernelbench.format import KernelBenchFormat
from ..sizes import Configuration
from .configurations import robust_configurations

if TYPE_CHECKING:
    from ...task import Task

_FORWARD, _BACKWARD = "func_forward.py", "func_backward.py"
_ROBUST_FILES = (_FORWARD, _BACKWARD, "config_forward.json", "config_backward.json")
_BINDING = re.compile(r'\.\s*def\s*\(\s*"(\w+)"')


class SakanaFormat(KernelBenchFormat):
    name = "sakana"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        return super().recognize(found) if _forward_takes_fn(found.tree) else None

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from .task import SakanaTask

        return SakanaTask(folder / problem.entry, settings)


class RobustFormat(ProblemFormat):
    name = "robust_kbench"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        if not _forward_takes_fn(found.tree) or "get_init_inputs" in found.names:
            return None
        found.require("Model", "get_inputs")
        entry, parts = found.entry, {}
        if entry in _ROBUST_FILES:
            parts = {
                path: python_source(path, found.files[path]).encode() for path in _ROBUST_FILES if path in found.files
            }
        else:
            entry = _BACKWARD if re.search(r"^class AutogradFunction\b", found.source, re.M) else _FORWARD
        return Problem(name=found.name, format=self.name, entry=entry, files=found.with_imports(entry) | parts)

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from .task import RobustTask

        entry = self.reference_file(problem, backward=settings.backward)
        return RobustTask(folder / entry, settings, robust_configurations(problem.files, entry))

    def reference_file(self, problem: Problem, *, backward: bool = False) -> str:
        return _BACKWARD if backward and _BACKWARD in problem.files else problem.entry

    def implies_backward(self, problem: Problem, source: str) -> bool:
        """A bare kernel that binds only `backward`, for a task whose entry is its forward part."""
        if problem.entry == _BACKWARD or _BACKWARD not in problem.files or not is_native(source):
            return False
        bound = _BINDING.findall(source)
        return "backward" in bound and "forward" not in bound

    def has_gradients(self, problem: Problem, settings: ProblemSettings) -> bool:
        return settings.backward or problem.entry == _BACKWARD

    def listed_cases(self, problem: Problem, *, backward: bool = False) -> list[Configuration]:
        return robust_configurations(problem.files, self.reference_file(problem, backward=backward))


def _forward_takes_fn(tree: ast.Module) -> bool:
    """Sakana's swap point: `Model.forward(..., fn=reference_function)`."""
    models = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    methods = [node for model in models for node in model.body if isinstance(node, ast.FunctionDef)]
    return any(
        argument.arg == "fn"
        for method in methods
        if method.name == "forward"
        for argument in method.args.args + method.args.kwonlyargs
    )
