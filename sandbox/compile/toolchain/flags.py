"""Reads a request's compiler flags as `load_inline` would, and says how far they can be trusted."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath

from ..request import BuildRequest
from .compilers import Toolchain

_SHELL_SYNTAX = re.compile(r"[$`;&|<>(){}*?\[\]~#\n\r]")
_MACRO = r"-[DU][A-Za-z_]\w*(=[\w.+\-\" ]*)?"
_HOST = re.compile(
    rf"{_MACRO}|-O([0-3sgz]|fast)?|--?std=(c|gnu)\+\+\w\w|-g[0-3]?|-w|-pthread|-m[\w.=+-]+|-l[\w+-]+"
    r"|-W(?!error)[\w=+-]+"
    r"|-f(no-)?(fast-math|openmp(-simd)?|PIC|pic|unroll(-all)?-loops|tree-[a-z-]*vectorize|math-errno|trapping-math"
    r"|(unsafe-math-optimizations|finite-math-only|associative-math|reciprocal-math|signed-zeros|strict-aliasing)"
    r"|omit-frame-pointer|inline-functions|prefetch-loop-arrays|permissive|fp-contract=\w+|visibility=\w+)"
)
_LINK = re.compile(r"-l:?[\w.+-]+|-fopenmp|-pthread|-O[0-3]|-s")
_NVCC_SWITCH = re.compile(
    r"--?(use_fast_math|expt-relaxed-constexpr|(expt-)?extended-lambda|lineinfo|generate-line-info|g|G|w|restrict"
    r"|extra-device-vectorization|res-usage|resource-usage|allow-unsupported-compiler|Wno-deprecated-gpu-targets)"
    r"|-l[\w+-]+"
)
_NVCC_VALUED = re.compile(
    r"--?(?P<name>std|optimize|arch|gpu-architecture|gencode|generate-code|code|gpu-code|maxrregcount|ftz|prec-div"
    r"|prec-sqrt|fmad|Xptxas|ptxas-options|Xcompiler|compiler-options|t|threads|diag-suppress|Xcudafe|Xfatbin)"
    r"(=(?P<value>.*))?"
)
_TOOL_OPTIONS = re.compile(
    r"([, ]*--?(v|verbose|O\d|opt-level=\d|dlcm=\w+|dscm=\w+|warn[\w-]+|maxrregcount=\d+|allow-expensive-optimizations"
    r"(=\w+)?|register-usage-level=\d+|def-load-cache=\w+|diag_suppress=\w+|compress-all))+"
)
_NO_HALF = ["HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS"]
HALF_MACROS = [f"-D__CUDA_NO_{name}__" for name in _NO_HALF]


@dataclass
class Flags:
    cxx: list[str] = field(default_factory=list)
    """For a C++ source."""
    nvcc: list[str] = field(default_factory=list)
    """For a CUDA source, without the architecture that torch adds."""
    nvcc_host: list[str] = field(default_factory=list)
    """What nvcc would hand on to its host compiler."""
    link: list[str] = field(default_factory=list)
    unusual: str | None = None
    """A flag whose effect we do not know. It is left to the stock build."""
    needs_shell: bool = False
    """A flag has a variable, a pipe or the like, so we cannot even tell what the compiler will be given."""
    foreign_paths: bool = False
    """A flag names a folder whose contents are in no cache key."""

    @property
    def cacheable(self) -> bool:
        return self.unusual is None and not self.foreign_paths

    @property
    def machine(self) -> str:
        return processor_for(self.cxx + self.nvcc_host)

    @property
    def threads(self) -> list[str]:
        """Lets nvcc preprocess for the host and the device at once. It would warn of a second such flag."""
        return [] if any(re.fullmatch(r"--?(t|threads)(=.*)?", flag) for flag in self.nvcc) else ["--threads=2"]


def processor_for(flags: list[str]) -> str:
    """What `-march=native` would mean here, for cache keys."""
    return _processor() if any(flag.endswith("=native") for flag in flags) else ""


def read_flags(request: BuildRequest, toolchain: Toolchain) -> Flags:
    reader = _Reader(toolchain)
    flags = reader.flags
    flags.cxx = ["-fPIC", toolchain.standard, *reader.plain(reader.words(request.cflags), _HOST)]
    flags.link = reader.plain(reader.words(request.ldflags), _LINK)
    for path in request.include_paths:
        if path.startswith("/") or ".." in path:
            reader.note_folder(path)
    if request.uses_cuda:
        own = reader.words(request.cuda_cflags)
        if not any(flag.strip().startswith("-std=") for flag in request.cuda_cflags):
            own.append(toolchain.standard)
        flags.nvcc = [*HALF_MACROS, "--expt-relaxed-constexpr", "--compiler-options", "-fPIC", *own]
        flags.nvcc_host = list(reader.nvcc_host(flags.nvcc))
    return flags


def standard_of(flags: list[str]) -> int | None:
    found = [match for flag in flags if (match := re.fullmatch(r"--?std=(?:c|gnu)\+\+(\d\d)", flag))]
    return int(found[-1][1]) if found else None


class _Reader:
    def __init__(self, toolchain: Toolchain) -> None:
        self.flags = Flags()
        homes = [toolchain.torch, toolchain.torch.with_name("nvidia"), toolchain.cuda_home, Path("/usr/local/cuda")]
        self._homes = [home for home in (*homes, *toolchain.header_folders) if home and home != Path("/usr")]

    def words(self, given: list[str]) -> list[str]:
        """Splits flags as a shell would, since torch hands them to one: empty ones vanish, and one string may hold
        several.
        """
        if special := next((flag for flag in given if _SHELL_SYNTAX.search(flag.strip())), None):
            self._unusual(special)
            self.flags.needs_shell = True
        try:
            return shlex.split(" ".join(given))
        except ValueError:
            self._unusual(" ".join(given))
            return []

    def plain(self, words: list[str], usual: re.Pattern[str]) -> list[str]:
        joined = list(_join_values(words))
        for word in joined:
            if folder := re.fullmatch(r"(?:-I|-L|-isystem|-Wl,-rpath[,=])([^,]+)", word):
                self.note_folder(folder[1])
            elif not usual.fullmatch(word):
                self._unusual(word)
        return joined

    def nvcc_host(self, words: list[str]) -> Iterator[str]:
        rest = _join_values(words)
        for word in rest:
            if re.fullmatch(r"-O[0-3]|-[DUIL].+|-isystem.+", word):
                yield from self.plain([word], _HOST)
            elif option := _NVCC_VALUED.fullmatch(word):
                yield from self._valued(option["name"], option["value"] or next(rest, ""))
            elif not _NVCC_SWITCH.fullmatch(word):
                self._unusual(word)

    def _valued(self, name: str, value: str) -> list[str]:
        if name in ("Xcompiler", "compiler-options"):
            return self.plain(value.replace(",", " ").split(), _HOST)
        if name in ("std", "optimize"):
            return self.plain([f"-std={value}" if name == "std" else f"-O{value}"], _HOST)
        usual = _TOOL_OPTIONS if name.startswith("X") or name == "ptxas-options" else re.compile(r"[\w=,-]+")
        if not usual.fullmatch(value):
            self._unusual(f"-{name} {value}")
        return []

    def note_folder(self, folder: str) -> None:
        path = PurePosixPath(os.path.normpath(folder))
        self.flags.foreign_paths |= not any(path.is_relative_to(home) for home in self._homes)

    def _unusual(self, flag: str) -> None:
        self.flags.unusual = self.flags.unusual or flag[:80]


def _join_values(words: list[str]) -> Iterator[str]:
    rest = iter(words)
    for word in rest:
        yield word + next(rest, "") if word in ("-D", "-U", "-I", "-L", "-l", "-isystem") else word


@cache
def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return "\n".join(line for line in lines if line.startswith(("model", "flags", "Features", "CPU part")))
