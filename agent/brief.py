"""What a proposer knows of its task before the first attempt."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Literal, Self

from kernelloop.errors import InfraError, ProblemError

from ..problems.formats.table import format_of
from ..problems.spec import Problem
from ..sandbox.devices.targets import TargetGpu, find_target
from ..sandbox.languages import LANGUAGES, Language, LanguageName, language_of
from ..sandbox.options import Options
from ..sandbox.verdict import ProblemReport
from .called_code import CalledCode, choose_called
from .case_names import CaseNames
from .ledger import Memory

_NO_MEMORY = Memory()


def refuse_unusable_backend(backend: LanguageName | None, options: Options, device_kinds: Set[str]) -> None:
    """Raises if the backend cannot run on the device.

    Called before the reference runs, since one sized for a GPU can take minutes on the CPU.
    """
    if runs_on_cpu(options, device_kinds) and not _target_of(options, backend):
        _require_device(backend, "cpu")


def runs_on_cpu(options: Options, device_kinds: Set[str]) -> bool:
    return options.device == "cpu" or (options.device == "auto" and device_kinds == {"cpu"})


def _target_of(options: Options, backend: LanguageName | None) -> TargetGpu | None:
    is_for_cpu = backend is not None and LANGUAGES[backend].device == "cpu"
    return find_target(options.target_gpu) if options.target_gpu and not is_for_cpu else None


def _require_device(backend: LanguageName | None, device: str) -> None:
    if backend is None or LANGUAGES[backend].device == device:
        return
    if device == "cpu":
        raise ProblemError(
            f"The {backend} backend needs a GPU, and the device is the CPU. Its backend is cpp. "
            "`check` and the MCP tools can compile for a GPU that is not here: name a target GPU, such as H100."
        )
    raise ProblemError(f"The {backend} backend is for the CPU, and the device is a GPU. Choose the device cpu.")


@dataclass(frozen=True)
class RuleFacts:
    """What `prompts/rules.md.j2` depends on. The defaults are for any problem, under default options."""

    entry_point: str = "ModelNew"
    is_function: bool = False
    on_gpu: bool = True
    tf32: bool | None = None
    """Whether TF32 passes. None where the reference has not run on the GPU."""
    allows_reused_outputs: bool = False
    allows_folding: bool = False


@dataclass(frozen=True)
class Brief:
    problem: Problem
    report: ProblemReport
    options: Options
    device_kind: Literal["cpu", "cuda"]
    backend: LanguageName
    memory: Memory = _NO_MEMORY
    target: TargetGpu | None = None
    """The GPU to write for, where there is none. The report is then the CPU's."""
    lacks: Literal["report", "compiled"] | None = None
    """What has not been measured yet."""
    against_compile: bool = False
    """Whether `torch.compile` sets the time to beat."""

    @classmethod
    def of(cls, problem: Problem, report: ProblemReport, options: Options, backend: LanguageName | None = None) -> Self:
        """Raises `ProblemError` if no candidate could be correct."""
        if report.error is not None:
            kind = InfraError if report.error_owner == "infrastructure" else ProblemError
            raise kind(report.error.message, report.error.code)
        on_gpu = report.environment is not None and report.environment.device.startswith("cuda")
        target = None if on_gpu else _target_of(options, backend)
        device = "cuda" if on_gpu or target else "cpu"
        _require_device(backend, device)
        return cls(problem, report, options, device, backend or language_of("", device).name, target=target)

    @property
    def rules(self) -> RuleFacts:
        is_measured = self.lacks != "report" and not self.target
        unmeasured = False if self.options.allow_tf32 is False or self.device_kind == "cpu" else self.options.allow_tf32
        return RuleFacts(
            self.entry_point,
            self.is_function,
            on_gpu=self.device_kind == "cuda",
            tf32=self.report.tf32 if is_measured else unmeasured,
            allows_reused_outputs=self.options.allow_reused_outputs,
            allows_folding="folds_weights" in self.options.accept_warnings,
        )

    @property
    def cases(self) -> list[str]:
        return [*map(CaseNames(self.problem).in_text, self.report.cases)]

    def called(self, most_characters: int) -> CalledCode:
        return choose_called(self.report.called, most_characters)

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
