"""The fast path: compiles a request's sources side by side, and links them."""

import re
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..request import is_cuda_file
from ..toolchain.flags import standard_of
from ..toolchain.job import BuildJob, BuildStep, Interrupted, command
from ..toolchain.linking import import_fault, library_env, list_symbols, undefined_symbols
from ..toolchain.plan import BuildPlan, Built, NeedsStock
from .support import BINDING, binding_library
from .units import Compiled, SourceCompiler

_PATIENCE_SECONDS = 2.0
_BINDING_TYPE = re.compile(r"\(.*(pybind11|kernelloop::binding)::(module_|arg|none)\b")


class _Stop(threading.Event):
    """An event that also counts as set when the caller's event is."""

    def __init__(self, outer: threading.Event | None) -> None:
        super().__init__()
        self._outer = outer

    def is_set(self) -> bool:
        return super().is_set() or bool(self._outer and self._outer.is_set())


def build_fast(job: BuildJob, plan: BuildPlan) -> Built:
    """Builds by the fast path. Raises `NeedsStock` if only torch's own build is sure to be right."""
    if fault := _flag_fault(job, plan):
        return Built("none", None, fault)
    _refuse_the_unusual(plan)
    several = sum(map(is_cuda_file, plan.request.sources)) > 1
    built = _compile_and_link(job, plan, "there are several .cu files" if several else None)
    if isinstance(built, str):
        built = _compile_and_link(job, plan, built)
    if isinstance(built, str):
        raise NeedsStock(built)
    return built


def _flag_fault(job: BuildJob, plan: BuildPlan) -> str | None:
    """An error in the flags that needs no compiler to find. torch's own build would report it after a minute."""
    request, flags, lowest = plan.request, plan.flags, job.toolchain.lowest_standard
    for name in request.sources:
        standard = standard_of(flags.nvcc_host if is_cuda_file(name) else flags.cxx)
        first_line = request.files[name].lstrip().partition("\n")[0]
        if (
            standard
            and standard < lowest
            and first_line in ("#include <torch/extension.h>", "#include <torch/types.h>")
        ):
            return f"error: this torch's headers need C++{lowest} or later. Remove the flag -std=c++{standard}."
    if flags.unusual and any(map(is_cuda_file, request.sources)) and request.uses_cuda and not flags.needs_shell:
        probe = job.run(command(job.toolchain.nvcc, *flags.nvcc, "--dryrun", "-c", "x.cu"), job.new_folder())
        if not probe.ok and "nvcc fatal   : Unknown option" in probe.log:
            return probe.log
    return None


def _refuse_the_unusual(plan: BuildPlan) -> None:
    request = plan.request
    if plan.flags.unusual:
        raise NeedsStock(f"we do not know what the flag {plan.flags.unusual} does")
    if plan.targets.flags is None:
        raise NeedsStock("TORCH_CUDA_ARCH_LIST is not a list of numbers")
    if not request.name.isidentifier():
        raise NeedsStock("the extension's name is not an identifier")
    objects = {(PurePosixPath(name).stem, is_cuda_file(name)) for name in request.sources}
    suffixes = {".cpp", ".cc", ".cxx", *([".cu"] if request.uses_cuda else [])}
    if len(objects) < len(request.sources) or any(Path(name).suffix not in suffixes for name in request.sources):
        raise NeedsStock("the sources are not plain .cpp and .cu files with distinct names")


def _compile_and_link(
    job: BuildJob, plan: BuildPlan, unsplittable: str | None, needs_full: str | None = None
) -> Built | str:
    """Compiles the sources side by side and links them.

    Returns a string, the reason, if it must be tried again without splitting.
    """
    stop = _Stop(job.cancel)
    stoppable = replace(job, cancel=stop)
    # Kernels first: their errors are the ones to show.
    names = sorted(plan.request.sources, key=lambda name: not is_cuda_file(name))
    with ThreadPoolExecutor(min(len(names), 8) + 1) as pool:
        try:
            binding = pool.submit(binding_library, stoppable)
            tasks = [
                pool.submit(SourceCompiler(stoppable, plan, name, needs_full).compile, unsplittable) for name in names
            ]
            results = _gather(tasks)
            libraries = [binding.result()] if all(result.ok for result in results) else []
        finally:
            stop.set()
    ways = [result.way for result in results]
    path = "full" if "full" in ways else ways[0]
    reason = "; ".join(result.reason for result in results if result.reason) or None
    log = "".join(step.log for result in results for step in result.steps if libraries or not step.ok)
    if not libraries:
        return Built(path, reason, log)
    link = _link(job, plan, results, libraries[0])
    fault = import_fault(plan.request, link) if link.ok else link.log
    if not link.ok and "multiple definition" in link.log and "PyInit" not in link.log and not unsplittable:
        return "its two halves define the same symbol"
    if (
        "full" in ways
        and len(set(ways)) > 1
        and not needs_full
        and _BINDING_TYPE.search(fault or undefined_symbols(link))
    ):
        # A type of the lean headers, such as `py::module_`, is not the real one of the same name.
        return _compile_and_link(job, plan, unsplittable, "its sources do not link with two kinds of header")
    if fault:
        return Built(path, reason, fault)
    return Built(path, reason, log, [link.artifact(f"{plan.request.name}.so"), *libraries])


def _gather(tasks: list[Future[Compiled]]) -> list[Compiled]:
    """Waits for the sources. Once one has a certain error, the others get only a moment to add theirs."""
    pending, timeout = set(tasks), None
    while pending:
        done, pending = wait(pending, timeout, FIRST_COMPLETED)
        if not done:
            break
        if any(not task.exception() and not task.result().ok for task in done):
            timeout = _PATIENCE_SECONDS
    finished = [task for task in tasks if task not in pending]
    if timeout:
        errors = [error for task in finished if (error := task.exception())]
        if fatal := [error for error in errors if not isinstance(error, NeedsStock | Interrupted)]:
            raise fatal[0]
        return [task.result() for task in finished if not task.exception()]
    return [task.result() for task in finished]


def _link(job: BuildJob, plan: BuildPlan, results: list[Compiled], binding: Path) -> BuildStep:
    request, toolchain = plan.request, job.toolchain
    objects = [path for result in results for path in result.objects]
    ours = ["-Wl,--no-as-needed", f"-L{binding.parent}", f"-l{BINDING}", "-Wl,-rpath,$ORIGIN"]
    folders = [f"-L{toolchain.torch / 'lib'}", *([f"-L{toolchain.cuda_lib}", "-lcudart"] if request.uses_cuda else [])]
    link = command(toolchain.cxx, *objects, "-shared", *plan.flags.link, *ours, *folders, "-o", f"{request.name}.so")
    return job.run(f"{link} && {list_symbols(request)}", job.new_folder(), library_env(job, request))
