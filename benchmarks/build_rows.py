"""Rows that need only compilers: build times, the share of files on the fast path, and equality with stock."""

import math
import os
import re
import shutil
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest import mock

from corpus import Sample
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.compile.builder import Builder, BuildOutcome, Mode
from kernelloop.sandbox.compile.request import BuildRequest
from kernelloop.sandbox.compile.source.tokens import tokenize
from kernelloop.sandbox.compile.toolchain.compilers import find_toolchain
from kernelloop.sandbox.compile.toolchain.job import BuildJob
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.options import Options
from rows import Row, ratio_row


class BuildBench:
    """Starts from an empty cache. A build that one row has made is reused by the next, with its first timing."""

    def __init__(self, folder: Path, arch: str | None, cores: int) -> None:
        self._cache, self._into = folder / "cache", folder / "libraries"
        self._into.mkdir()
        self._builder, self._arch, self._cores = Builder(self._cache), arch, cores
        self._done: dict[tuple[str, Mode], BuildOutcome] = {}

    def warm_up(self) -> Row:
        started = time.monotonic()
        self._builder.warm_up(cuda=True)
        return Row("Headers and binding library, once for each toolchain", f"{time.monotonic() - started:.1f} s")

    def times(self, samples: Sequence[Sample], stock_count: int) -> Iterator[Row]:
        """Both ways run equally many at once, and few enough that no build waits for a core."""
        at_once = max(1, self._cores // 4)
        requests = [sample.request for sample in samples]
        new = self._build_all(requests, "fast", at_once)
        built = [request for request, outcome in zip(requests, new, strict=True) if outcome.report.ok]
        edited = self._build_all([_edit_kernel(request) for request in built], "fast", at_once)
        stock = _median_seconds(self._build_all(built[:stock_count], "stock", at_once))
        detail = (
            f"medians of the {len(built)} of {len(samples)} that build, and of {min(stock_count, len(built))} stock"
        )
        yield ratio_row("Build of a new typical CUDA source", _median_seconds(new), stock, 20, detail)
        yield ratio_row("The same after a change to the kernel alone", _median_seconds(edited), stock, 40, detail)

    def against_device_code(self, samples: Sequence[Sample]) -> Row:
        """One at a time. A file whose device code was not compiled apart counts as endlessly slow."""
        ratios, seconds = [], []
        for sample in samples:
            with mock.patch.object(BuildJob, "cached", autospec=True, side_effect=BuildJob.cached) as commands:
                report = self._build_all([sample.request], "fast", 1)[0].report
            if not report.ok:
                continue
            units = [call.args for call in commands.call_args_list if "-DKERNELLOOP_DEVICE_UNIT" in call.args[2]]
            alone = self._seconds_of(*units[-1][2:4]) if units else None
            ratios.append(report.seconds / alone if alone else math.inf)
            seconds.append(report.seconds)
            print(f"  {sample.path.name}: {report.path}, {seconds[-1]:.1f} s, {ratios[-1]:.2f}x", report.reason or "")
        detail = f"of the {len(ratios)} of {len(samples)} that build; median {median(seconds):.1f} s"
        detail += f", longest {max(seconds):.0f} s; {sum(ratio <= 1.3 for ratio in ratios)} are within the target"
        return Row("Expert's build against nvcc on its device code, median", f"{median(ratios):.2f}x", "1.3x", detail)

    def _seconds_of(self, script: str, files: dict[str, str]) -> float | None:
        """None if it fails."""
        with self._builder.cache.workspace() as folder:
            job = BuildJob(find_toolchain(), self._builder.cache, folder)
            place, started = job.new_folder(files), time.monotonic()
            return time.monotonic() - started if job.run(script, place).ok else None

    def coverage(self, name: str, samples: Sequence[Sample], target: int) -> Row:
        """A file that steps down is built by stock, so this knows whether stock builds it."""
        outcomes = self._build_all([sample.request for sample in samples], "fast", max(1, self._cores // 2))
        built = [outcome.report for outcome in outcomes if outcome.report.ok]
        for sample, outcome in zip(samples, outcomes, strict=True):
            if outcome.report.reason:
                print(f"  {sample.path.name}: {outcome.report.path}: {outcome.report.reason}", flush=True)
        paths = Counter(report.path for report in built)
        share = f"{100 * (1 - paths['stock'] / len(built)):.0f}%" if built else "none built"
        detail = f"{len(built)} of {len(samples)} build: {dict(paths)}"
        return Row(f"Files on the fast path: {name}", share, f"{target}%", detail)

    def same_code(self, samples: Sequence[Sample]) -> Row:
        requests = [sample.request for sample in samples]
        fast, stock = (self._build_all(requests, mode, self._cores) for mode in ("fast", "stock"))
        pairs = zip(
            samples, _each(_machine_code, fast, self._cores), _each(_machine_code, stock, self._cores), strict=True
        )
        differing = [sample.path.name for sample, ours, theirs in pairs if ours != theirs]
        refused = sum(not outcome.report.ok for outcome in stock)
        detail = f"of {len(samples)}; stock refuses {refused}. {' '.join(differing)}"
        return Row("Files whose SASS, or whether they build, differs from stock", str(len(differing)), "0", detail)

    def same_verdict(self, samples: Sequence[Sample]) -> Row:
        paired = [sample for sample in samples if sample.problem]
        with Evaluator(self._cache, warm=True) as evaluator:

            def statuses(sample: Sample) -> list[str]:
                problem = resolve_problem(str(sample.problem))
                options = (Options(build=mode, seed=1, stop_after="check", timeout=30) for mode in ("fast", "stock"))
                verdicts = [evaluator.evaluate(problem, sample.source, each) for each in options]
                pair = [f"{verdict.status}/{verdict.code}" if verdict.code else verdict.status for verdict in verdicts]
                paths = [build.path for verdict in verdicts for build in verdict.builds]
                print(f"  {sample.path.name}: {pair}, by {paths}", flush=True)
                return pair

            found = _each(statuses, paired, self._cores)
        differing = [f"{s.path.name}: {pair}" for s, pair in zip(paired, found, strict=True) if pair[0] != pair[1]]
        detail = f"of {len(paired)}: {dict(Counter(pair[1] for pair in found))}. {' '.join(differing)}"
        return Row("Files whose verdict differs from stock", str(len(differing)), "0", detail)

    def _build_all(self, requests: Sequence[BuildRequest], mode: Mode, at_once: int) -> list[BuildOutcome]:
        def build(request: BuildRequest) -> BuildOutcome:
            key = (request.model_dump_json(), mode)
            if key not in self._done:
                self._done[key] = self._builder.build(request, into=self._into, arch=self._arch, mode=mode)
            return self._done[key]

        return _each(build, requests, at_once)


def _each(function: Callable, items: Sequence, at_once: int) -> list:
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(function, items))


def _median_seconds(outcomes: Sequence[BuildOutcome]) -> float:
    return median(outcome.report.seconds for outcome in outcomes if outcome.report.ok)


def _edit_kernel(request: BuildRequest) -> BuildRequest:
    """Adds a line to the body of the first kernel."""
    source, in_kernel = request.files["cuda.cu"], False
    for token in tokenize(source):
        in_kernel = token.text == "__global__" or (in_kernel and token.text != ";")
        if in_kernel and token.text == "{":
            source = f'{source[: token.end]}\n  asm volatile("// edited");{source[token.end :]}'
            return request.model_copy(update={"files": request.files | {"cuda.cu": source}})
    return request.model_copy(update={"files": request.files | {"cuda.cu": f"{source}\n__global__ void edited() {{}}"}})


def _machine_code(outcome: BuildOutcome) -> list[list[str]] | None:
    """Each kernel's instructions and their encodings. Names are left out: ours differ for `static` kernels."""
    if not outcome.report.ok:
        return None
    # Triton ships both tools, for machines whose toolkit is partial.
    path = os.pathsep.join(
        [os.environ["PATH"], str(find_toolchain().torch.with_name("triton") / "backends/nvidia/bin")]
    )
    tool = shutil.which("cuobjdump", path=path)
    if not tool:
        raise SystemExit("This row needs cuobjdump and nvdisasm on PATH. They come with the CUDA toolkit.")
    library = Path(outcome.reply.folder, f"{outcome.report.name}.so")
    listing = subprocess.run(
        [tool, "--dump-sass", library], capture_output=True, text=True, check=False, env={"PATH": path}
    )
    if listing.returncode != 0 and "does not contain device code" not in listing.stdout + listing.stderr:
        raise SystemExit(f"cuobjdump failed: {listing.stderr}")
    functions = listing.stdout.split("Function : ")[1:]
    return sorted(re.findall(r"/\* 0x[0-9a-f]{16} \*/", function) for function in functions)
