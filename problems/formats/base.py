"""What kernelloop needs to know of a problem format. Free of torch."""

import ast
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ..spec import Problem, ProblemSettings
from ..text import parse_python
from .files import ProblemFiles
from .sizes import Configuration

if TYPE_CHECKING:
    from ..task import Task


class ProblemFormat(ABC):
    name: ClassVar[str]
    """Stored with each problem, so it never changes."""
    candidate_function: ClassVar[str | None] = None
    """The function that a candidate defines, where it is not a class."""
    harness_files: ClassVar[tuple[str, ...]] = ()
    """Left out of prompts."""

    @abstractmethod
    def recognize(self, found: ProblemFiles) -> Problem | None:
        """None if the files are of another format. Raises `ProblemError` if they are of this one, and faulty."""

    @abstractmethod
    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        """Imports torch and runs the problem's files, which are in `folder`. Only judges and runners call it."""

    def summary(self, problem: Problem) -> str:
        """The first line of the problem's docstring, or of its model's."""
        tree = parse_python(problem.source) or ast.Module([], [])
        models = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
        return next((text.splitlines()[0] for node in [tree, *models] if (text := ast.get_docstring(node))), "")

    def reference_file(self, problem: Problem, *, backward: bool = False) -> str:
        return problem.entry

    def own_timeout(self, problem: Problem) -> float | None:
        """The seconds that the problem itself allows a candidate, if it says."""
        return None

    def implies_backward(self, problem: Problem, source: str) -> bool:
        """Whether this candidate can only be meant for the problem's gradients."""
        return False

    def has_gradients(self, problem: Problem, settings: ProblemSettings) -> bool:
        return settings.backward

    def listed_cases(self, problem: Problem, *, backward: bool = False) -> list[Configuration]:
        """Those that the problem lists as data. An export carries them, and reads any others from the code."""
        return []
