"""A GPU MODE task: a folder with `task.yml` and `reference.py`."""

from pathlib import Path
from typing import TYPE_CHECKING

from kernelloop.errors import ProblemError

from ...spec import Problem, ProblemSettings
from ...text import clean_source, decode_source
from ..base import ProblemFormat
from ..files import ProblemFiles, syntax_tree
from ..imports import global_names
from ..sizes import Configuration
from .manifest import MANIFEST, Manifest, parse_manifest

if TYPE_CHECKING:
    from ...task import Task

_REFERENCE = "reference.py"


class GpuModeFormat(ProblemFormat):
    name = "gpumode"
    candidate_function = "custom_kernel"
    harness_files = ("utils.py", "eval.py")

    def recognize(self, found: ProblemFiles) -> Problem | None:
        files = found.files
        if found.chosen is not None or MANIFEST not in files:
            return None
        text = decode_source(files[MANIFEST]).replace("\r\n", "\n")
        kept = {MANIFEST: text.encode()}
        for file in parse_manifest(text).task_files():
            # A task that has been stored or uploaded already has its files side by side.
            path = next((path for path in (file.source, file.name) if path in files), None)
            if path is None:
                raise ProblemError(f"{MANIFEST} lists {file.source}, which is missing. Is the checkout complete?")
            kept[file.name] = clean_source(decode_source(files[path])).encode() if path.endswith(".py") else files[path]
        if _REFERENCE not in kept:
            raise ProblemError(f"{MANIFEST} lists no {_REFERENCE}.")
        names = set(global_names(syntax_tree(_REFERENCE, kept[_REFERENCE].decode())))
        missing = [name for name in ("generate_input", "check_implementation") if name not in names]
        if missing and "*" not in names:
            raise ProblemError(f"{_REFERENCE} does not define {' or '.join(missing)}.", "missing_function")
        return Problem(name=found.name, format=self.name, entry=_REFERENCE, files=kept)

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from .task import GpuModeTask

        return GpuModeTask(folder, settings)

    def summary(self, problem: Problem) -> str:
        return _manifest(problem).description.strip().partition("\n")[0]

    def reference_file(self, problem: Problem, *, backward: bool = False) -> str:
        return _REFERENCE if _REFERENCE in problem.files else problem.entry

    def own_timeout(self, problem: Problem) -> float | None:
        manifest = _manifest(problem)
        return manifest.test_timeout + manifest.benchmark_timeout

    def listed_cases(self, problem: Problem, *, backward: bool = False) -> list[Configuration]:
        manifest = _manifest(problem)
        return [Configuration({}, sizes) for sizes in manifest.tests + manifest.benchmarks]


def _manifest(problem: Problem) -> Manifest:
    if MANIFEST not in problem.files:
        raise ProblemError(f"A GPU MODE task needs its {MANIFEST}.")
    return parse_manifest(problem.files[MANIFEST].decode(errors="replace"))
