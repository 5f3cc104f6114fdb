"""What a proposer knows of its task before the first attempt."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, Self

from kernelloop.errors import ProblemError

from ..problems.spec import Problem
from ..sandbox.options import Options
from ..sandbox.verdict import ProblemReport
from .settings import LanguageName


def refuse_unusable_backend(backend: LanguageName | None, options: Options, device_kinds: Set[str]) -> None:
    """Called before the reference runs, since one that is sized for a GPU can take minutes on the CPU."""
    if options.device == "cpu" or (options.device == "auto" and device_kinds == {"cpu"}):
        _require_cpu_backend(backend)


def _require_cpu_backend(backend: LanguageName | None) -> None:
    if backend in ("cuda", "triton"):
        raise ProblemError(f"The {backend} backend needs a GPU, and the device is the CPU. Its backend is cpp.")


@dataclass(frozen=True)
class Brief:
    problem: Problem
    report: ProblemReport
    options: Options
    device_kind: Literal["cpu", "cuda"]
    backend: LanguageName

    @classmethod
    def of(cls, problem: Problem, report: ProblemReport, options: Options, backend: LanguageName | None = None) -> Self:
        """Raises `ProblemError` if no candidate could be correct."""
        if report.error is not None:
            raise ProblemError(report.error.message, report.error.code)
        on_gpu = report.environment is not None and report.environment.device.startswith("cuda")
        if not on_gpu:
            _require_cpu_backend(backend)
        if backend == "cpp" and on_gpu:
            raise ProblemError("The cpp backend is for the CPU, and the device is a GPU. Choose the device cpu.")
        return cls(problem, report, options, "cuda" if on_gpu else "cpu", backend or ("cuda" if on_gpu else "cpp"))

    @property
    def is_function(self) -> bool:
        """Whether a candidate is a function, and not a class."""
        return self.problem.format == "gpumode"

    @property
    def entry_point(self) -> str:
        return "custom_kernel" if self.is_function else self.options.candidate_class

    @property
    def reference_file(self) -> str:
        return "reference.py" if self.is_function and "reference.py" in self.problem.files else self.problem.entry

    @property
    def sources(self) -> dict[str, str]:
        """The problem's Python files, the reference first."""
        helpers = ("utils.py", "eval.py") if self.is_function else ()
        names = [name for name in sorted(self.problem.files) if name.endswith(".py") and name not in helpers]
        texts = {name: self.problem.files[name].decode(errors="replace") for name in [self.reference_file, *names]}
        return {name: text for name, text in texts.items() if text.strip()}
