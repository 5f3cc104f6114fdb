"""Every language that a kernel can be written in. Each also has a template in `agent/prompts/languages/`."""

import re
from dataclasses import dataclass
from traceback import walk_tb
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class Language:
    name: str
    """What `--backend` takes."""
    device: Literal["cpu", "cuda"]
    prompt_name: str
    marker: str
    """A pattern that a candidate in this language holds."""
    is_default: bool = False
    """For its device."""
    built_ahead: bool = False
    """The worker builds it, before the device is taken."""
    compiler_module: str | None = None
    """An exception from this Python package is a compile error, with the code `NAME_error`."""
    compiler_frames: str | None = None
    """So is any exception beneath a `FILE:FUNCTION` with this pattern, for a compiler that runs the kernel's Python."""

    def appears_in(self, source: str) -> bool:
        return re.search(self.marker, source) is not None


_EXTENSION = "cpp_extension|load_inline|PYBIND11_MODULE"
LANGUAGES = {
    language.name: language
    for language in (
        Language("cuda", "cuda", "CUDA, built with `load_inline`", _EXTENSION, is_default=True, built_ahead=True),
        Language(
            "triton",
            "cuda",
            "Triton",
            r"\b(import|from) triton\b",
            compiler_module="triton.compiler",
            compiler_frames=r"/triton/compiler/compiler\.py:compile$|/triton_ahead\.py:_require_room$",
        ),
        Language(
            "cute",
            "cuda",
            "CuTe DSL",
            r"cutlass\.cute",
            compiler_frames=r"/cutlass/.*:(generate_original_ir|compile_and_jit|preprocess_and_execute|run_preprocessor)$",
        ),
        Language(
            "tilelang", "cuda", "TileLang", "import tilelang", compiler_frames="/tilelang/(language|engine|contrib)/"
        ),
        Language("cpp", "cpu", "C++, built with `load_inline`", _EXTENSION, is_default=True, built_ahead=True),
    )
}

if TYPE_CHECKING:
    LanguageName = str
else:
    LanguageName = Literal[*LANGUAGES]


def language_of(source: str, device: str) -> Language:
    """The device's default, unless the source shows another."""
    possible = sorted((each for each in LANGUAGES.values() if each.device == device), key=lambda each: each.is_default)
    return next(each for each in possible if each.is_default or each.appears_in(source))


def may_build(source: str) -> bool:
    """Whether the source seems to build an extension.

    If not, it gets no first pass. A build that this misses is made when the runner asks for it.
    """
    return any(language.built_ahead and language.appears_in(source) for language in LANGUAGES.values())


def compile_error_code(error: BaseException) -> str | None:
    """Set if a language's own compiler raised it."""
    frames = [f"{frame.f_code.co_filename}:{frame.f_code.co_name}" for frame, _ in walk_tb(error.__traceback__)]
    for language in LANGUAGES.values():
        by_type = language.compiler_module and type(error).__module__.startswith(language.compiler_module)
        if by_type or any(language.compiler_frames and re.search(language.compiler_frames, each) for each in frames):
            return f"{language.name}_error"
    return None
