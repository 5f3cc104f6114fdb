"""A Python file with a function and `get_inputs`. It is stored with a `Model` that calls the function."""

import ast
from pathlib import Path

from kernelloop.errors import ProblemError

from ...spec import Problem
from ..files import ProblemFiles
from ..kernelbench.format import KernelBenchFormat

_USUAL_NAMES = ("reference", "ref_kernel", "run", "forward")
_NOT_A_REFERENCE = ("get_inputs", "get_init_inputs", "random_shape", "check_output", "main")


class FunctionFormat(KernelBenchFormat):
    name = "function"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        if "get_inputs" not in found.names or found.names & {"Model", "ModelNew", "get_init_inputs", "*"}:
            return None
        defined = [each.name for each in found.tree.body if isinstance(each, ast.FunctionDef)]
        public = [name for name in defined if name[0] != "_" and name not in _NOT_A_REFERENCE]
        choices = [name for name in _USUAL_NAMES if name in found.names][:1] or public
        if not choices:
            return None
        if len(choices) > 1:
            raise ProblemError(f"{found.entry} defines {', '.join(choices)}. Name the one to speed up `reference`.")
        model = Path(__file__).with_name("model.py.txt").read_text(encoding="utf-8").replace("FUNCTION", choices[0])
        source = f"{found.source.rstrip()}\n\n\n{model}".encode()
        return Problem(
            name=found.name, format=self.name, files=found.with_imports("problem.py") | {"problem.py": source}
        )
