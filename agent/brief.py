"""What a proposer knows of its task before the first attempt."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, Self

from kernelloop.errors import InfraError, ProblemError

from ..problems.formats.table import format_of
from ..problems.spec import Problem
from ..sandbox.languages import LANGUAGES, Language, LanguageName, language_of
from ..sandbox.options import Options
from ..sandbox.verdict import ProblemReport
from .ledger import Memory

_NO_MEMORY = Memory()


def refuse_unusable_backend(backend: LanguageName | None, options: Options, device_kinds: Set[str]) -> None:
    """Called before the reference runs, since one that is sized for a GPU can take minutes on the CPU."""
    if options.device == "cpu" or (options.device == "auto" and device_kinds == {"cpu"}):
        _require_device(backend, "cpu")


def _require_device(backend: LanguageName | None, device: str) -> None:
    if backend is None or LANGUAGES[backend].device == device:
        return
    if device == "cpu":
        raise ProblemError(f"The {backend} backend needs a GPU, and the device is the CPU. Its backend is cpp.")
    raise ProblemError(f"The {backend} backend is for the CPU, and the device is a GPU. Choose the device cpu.")


@dataclass(frozen=True)
class Brief:
    problem: Problem
    report: ProblemReport
    options: Options
    device_kind: Literal["cpu", "cuda"]
    backend: LanguageName
    memory: Memory = _NO_MEMORY

    @classmethod
    def of(cls, problem: Problem, report: ProblemReport, options: Options, backend: LanguageName | None = None) -> Self:
        """Raises `ProblemError` if no candidate could be correct."""
        if report.error is not None:
            kind = InfraError if report.error_owner == "infrastructure" else ProblemError
            raise kind(report.error.message, report.error.code)
        on_gpu = report.environment is not None and report.environment.device.startswith("cuda")
        device = "cuda" if on_gpu else "cpu"
        _require_device(backend, device)
        return cls(problem, report, options, device, backend or language_of("", device).name)

    @property
    def language(self) -> Language:
        return LANGUAGES[self.backend]

    @property
    def is_function(self) -> bool:
        """Whether a candidate is a function, and not a class."""
        return format_of(self.problem).candidate_function is not None

    @property
    def entry_point(self) -> str:
        return format_of(self.problem).candidate_function or self.options.candidate_class

    @property
    def reference_file(self) -> str:
        return format_of(self.problem).reference_file(self.problem)

    @property
    def sources(self) -> dict[str, str]:
        """The problem's Python files, the reference first."""
        helpers = (*format_of(self.problem).harness_files, "capture_support/", "recording_support/")
        names = [name for name in sorted(self.problem.files) if name.endswith(".py") and not name.startswith(helpers)]
        texts = {name: self.problem.files[name].decode(errors="replace") for name in [self.reference_file, *names]}
        return {name: text for name, text in texts.items() if text.strip()}
