"""Compiles one source to object files, by the fastest way that is sure to give stock's answer.

split   g++ gets the host code and nvcc the device code, with lean headers
lean    the file's own compiler gets all of it, with lean headers
full    torch's own headers, for the host code of a split or for a C++ file
"""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TypeGuard

from ..request import is_cuda_file
from ..source import headers
from ..source.effort import Unsplittable
from ..source.own_headers import flattened
from ..source.split import Split, Unit
from ..source.tokens import included_path, tokenize
from ..toolchain.compilers import NATIVE, digest_of, native_digest, public_headers
from ..toolchain.job import BuildJob, BuildStep, command, include_flags
from ..toolchain.plan import BuildPlan, NeedsStock
from .blame import Cause, Doubt, doubt_about
from .lean import LeanSource, NeedsFullHeaders
from .support import LEAN_INCLUDES, precompiled_header
from .vocabulary import header_vocabulary, stock_vocabulary

_OBJECT, _SYMBOLS = "unit.o", "symbols.txt"
_ONLY_NVCC_KNOWS = re.compile(r"__\w+|(thread|block)Idx|(block|grid)Dim|warpSize|thrust|cuda|atomic[A-Z]\w+")
_KNOWS_ITS_LINE = re.compile(r'__LINE__|\bassert\b|_ASSERT|TORCH_WARN|source_location|R"')


@dataclass(frozen=True)
class Compiled:
    way: str
    steps: Sequence[BuildStep]
    """In the order of linking."""
    reason: str | None = None
    """Why a faster way was not taken."""

    @property
    def ok(self) -> bool:
        return all(step.ok for step in self.steps)

    @property
    def objects(self) -> list[Path]:
        return [step.artifact(_OBJECT) for step in self.steps]


class SourceCompiler:
    def __init__(self, job: BuildJob, plan: BuildPlan, name: str, needs_full: str | None = None) -> None:
        """`needs_full` is a reason, known beforehand, to use torch's own headers."""
        self._job, self._plan, self._name, self._needs_full = job, plan, name, needs_full
        self._text = plan.request.files[name]
        self._cuda = is_cuda_file(name) and plan.request.uses_cuda
        included = {PurePosixPath(path).name for path in _includes(self._text)}
        others = {path: text for path, text in plan.request.files.items() if path != name}
        self._own_headers = others if any(PurePosixPath(path).name in included for path in others) else {}
        self._all_headers = self._own_headers | (public_headers() if "kernelloop/" in self._text else {})
        reached = (path for text in (self._text, *self._own_headers.values()) for path in _includes(text))
        self._includes_torch = any(path.startswith(("torch/", "ATen/", "c10/")) for path in reached)

    def compile(self, unsplittable: str | None = None) -> Compiled:
        """Compiles the source by the fastest path that is sure to match stock. Raises `NeedsStock` if none is."""
        if not self._cuda:
            return self._compile_cpp()
        if not self._includes_torch:  # There is nothing to spare nvcc, so this is stock's own command.
            return Compiled("full", [self._nvcc(self._text, [])], f"{self._name} does not include torch")
        try:
            if self._own_headers:
                return self._compile_flattened(unsplittable)
            if unsplittable:
                raise Unsplittable(unsplittable)
            result = self._compile_split(Split(self._text))
        except (Unsplittable, RecursionError) as refusal:
            result = Doubt("split", str(refusal))
        return result if isinstance(result, Compiled) else self._compile_whole(f"not split: {result.reason}")

    def _compile_flattened(self, unsplittable: str | None) -> Compiled:
        request = self._plan.request
        flat = flattened(self._name, request.files, request.include_paths)
        text = "\n".join(flat.lines)
        if {PurePosixPath(x).name for x in _includes(text)} & {PurePosixPath(x).name for x in self._own_headers}:
            raise Unsplittable("it includes headers of its own")
        plan = replace(self._plan, request=request.model_copy(update={"files": {self._name: text}}))
        result = SourceCompiler(self._job, plan, self._name, self._needs_full).compile(unsplittable)
        return replace(result, steps=[replace(step, log=flat.relocated(step.log, self._name)) for step in result.steps])

    def _compile_cpp(self) -> Compiled:
        flags = self._plan.flags.cxx
        try:
            step = self._gcc(self._with_lean(self._text, self._lean.words), flags, lean=True)
            doubt = self._doubt(step)
            if not doubt:
                return Compiled("lean", [step])
            reason = doubt.reason
        except NeedsFullHeaders as need:
            reason = str(need)
        # This is stock's own command, so its errors are final.
        return Compiled(
            "full", [self._gcc(self._text, flags, lean=False)], f"{self._name} needs full headers: {reason}"
        )

    def _compile_whole(self, reason: str) -> Compiled:
        try:
            step = self._nvcc(self._with_lean(self._text, self._lean.words), LEAN_INCLUDES)
        except NeedsFullHeaders as need:
            raise NeedsStock(f"{reason}; {need}") from None
        if doubt := self._doubt(step):
            raise NeedsStock(reason if doubt.reason in reason else f"{reason}; {doubt.reason}")
        return Compiled("lean", [step], reason)

    def _compile_split(self, split: Split) -> Compiled | Doubt:
        is_guess = split.has_kernel_templates
        with ThreadPoolExecutor(1) as pool:
            unit = split.guessed_device() if is_guess else split.device()
            early = pool.submit(self._device, split, unit) if unit else None
            host = self._host(
                split, lambda: bool(early and not is_guess and early.done() and not _succeeded(early.result()))
            )
        device = early.result() if early else None
        if is_guess:
            device = self._in_place_of_guess(split, host, device)
        parts = [part for part in (device, host) if part]
        if failed := [part for part in parts if isinstance(part, Compiled) and not part.ok]:
            return Compiled("split", [step for part in failed for step in part.steps])
        if doubts := [part for part in parts if isinstance(part, Doubt)]:
            return doubts[0]
        assert isinstance(host, Compiled) and isinstance(device, Compiled)
        if missing := _not_emitted(split, host, device):
            return Doubt("split", f"nvcc did not emit {min(missing)[:120]}")
        # The device object goes first, so that its kernels replace the host object's placeholders.
        return replace(host, steps=[*device.steps, *host.steps])

    def _in_place_of_guess(
        self, split: Split, host: Compiled | Doubt, guess: Compiled | Doubt | None
    ) -> Compiled | Doubt | None:
        """The device object: the guessed one, if it has every kernel instance that the host object needs, or else a new
        one.
        """
        if not _succeeded(host):
            return None
        if _succeeded(guess) and not _not_emitted(split, host, guess):
            return guess
        return self._device(split, split.device(_symbols(host.steps[0], "UW")))

    def _host(self, split: Split, device_failed: Callable[[], bool]) -> Compiled | Doubt:
        unit, flags = split.host, self._plan.flags.nvcc_host
        nvcc_gives = headers.includes(["kernelloop/nvcc_host.h", *headers.cuda_headers(unit.words)])
        try:
            step = self._gcc(nvcc_gives + self._with_lean(unit.text, unit.words), flags, lean=True)
            doubt = self._doubt(step, (split, unit))
            if not doubt:
                return Compiled("split", [step])
        except NeedsFullHeaders as need:
            doubt = Doubt("headers", str(need))
        if doubt.about == "split" or device_failed():
            return doubt
        step = self._gcc(nvcc_gives + _numbered(unit.text), flags, lean=False)
        reason = f"the host code needs full headers: {doubt.reason}"
        return self._doubt(step, (split, unit)) or Compiled("full", [step], reason)

    def _device(self, split: Split, unit: Unit) -> Compiled | Doubt:
        start, end = self._lean.macro_checks(unit.words)
        prelude = headers.device_prelude(unit.words)
        flags = ["-DKERNELLOOP_DEVICE_UNIT", *self._job.toolchain.shared_stub_flags, *self._plan.flags.threads]
        step = self._nvcc(prelude + start + _numbered(unit.text) + end, flags)
        return self._doubt(step, (split, unit)) or Compiled("split", [step])

    @cached_property
    def _lean(self) -> LeanSource:
        stock = stock_vocabulary(self._job, self._plan.request.uses_cuda)
        return LeanSource(self._text, self._all_headers, self._job.toolchain.torch, stock)

    def _with_lean(self, text: str, words: set[str]) -> str:
        if self._needs_full:
            raise NeedsFullHeaders(self._needs_full)
        prelude = self._lean.prelude(words)
        start, end = self._lean.macro_checks(words)
        return prelude + start + _numbered(text) + end

    def _doubt(self, step: BuildStep, split: tuple[Split, Unit] | None = None) -> Doubt | None:
        if step.ok:
            return None
        cuda = self._plan.request.uses_cuda

        def supplier(name: str, qualified: bool) -> Cause | None:
            if stock_vocabulary(self._job, cuda).could_supply(name, qualified=qualified):
                return "split" if split and _ONLY_NVCC_KNOWS.fullmatch(name) else "headers"
            dropped = [path for path in (split[1].dropped_headers if split else []) if headers.adds_to_stock(path)]
            vocabularies = (header_vocabulary(self._job, [path], cuda) for path in dropped)
            return "split" if any(each.could_supply(name, qualified=qualified) for each in vocabularies) else None

        return doubt_about(step.log, self._own_headers | {self._name: self._text}, supplier, split)

    def _gcc(self, text: str, flags: list[str], *, lean: bool) -> BuildStep:
        own = LEAN_INCLUDES if lean else [f"-I{NATIVE}"]

        def first() -> list[str]:
            return ["-include", str(precompiled_header(self._job, flags))] if lean else []

        return self._run(
            self._job.toolchain.cxx,
            text,
            [*own, *flags, "-fmax-errors=10", "-fno-diagnostics-show-caret", "-xc++"],
            first,
        )

    def _nvcc(self, text: str, extra: list[str]) -> BuildStep:
        host_compiler = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
        flags = [*host_compiler, *extra, *(self._plan.targets.flags or []), *self._plan.flags.nvcc, "--resource-usage"]
        return self._run(self._job.toolchain.nvcc, text, [*flags, "-x", "cu"], list)

    def _run(self, compiler: str, text: str, flags: list[str], first: Callable[[], list[str]]) -> BuildStep:
        """`first` gives more flags, and is not called when the object is in the cache."""
        request, toolchain = self._plan.request, self._job.toolchain
        # Two extensions that differ only in name share their objects, unless the code asks for the name.
        named = any("TORCH_EXTENSION_NAME" in file for file in (text, *self._own_headers.values()))
        macros = ["-DTORCH_API_INCLUDE_EXTENSION_H", *([f"-DTORCH_EXTENSION_NAME={request.name}"] if named else [])]
        argv = [*macros, *include_flags(request, "."), *toolchain.system_includes(request.uses_cuda), *flags]
        # Editing a kernel moves the host code up or down the file. That must not cost a compile.
        content = text if _KNOWS_ITS_LINE.search(text) else re.sub(r"(?<!\\)\n\s*\n", "\n", text)
        tools = (
            toolchain.digest,
            self._job.added_headers,
            native_digest("**/*.h"),
            self._plan.flags.machine,
            compiler,
            argv,
        )
        key = digest_of(tools, self._name, content, self._all_headers)
        if self._plan.flags.cacheable and (found := self._job.lookup(key)):
            return found
        build = command(compiler, *first(), *argv, "-c", self._name, "-o", f"../{_OBJECT}")
        files = {f"src/{path}": file for path, file in (self._own_headers | {self._name: text}).items()}
        script = f"cd src && {build} && nm -C ../{_OBJECT} >../{_SYMBOLS}"
        return self._job.cached(key if self._plan.flags.cacheable else None, script, files, [_OBJECT, _SYMBOLS])


def _includes(text: str) -> list[str]:
    return [path for token in tokenize(text) if (path := included_path(token))]


def _numbered(text: str) -> str:
    return f"#line 1\n{text}\n\n"


def _succeeded(result: Compiled | Doubt | None) -> TypeGuard[Compiled]:
    return isinstance(result, Compiled) and result.ok


def _not_emitted(split: Split, host: Compiled, device: Compiled) -> set[str]:
    return split.kernel_symbols(_symbols(host.steps[0], "UW")) - set(_symbols(device.steps[0], "TW"))


def _symbols(step: BuildStep, kinds: str) -> list[str]:
    """The object's symbols of these kinds, by nm's letters: U undefined, T defined, W weak."""
    text = step.artifact(_SYMBOLS).read_text(errors="replace")
    return re.findall(rf"^[0-9a-f ]{{16}} [{kinds}] (.*)$", text, re.MULTILINE)
