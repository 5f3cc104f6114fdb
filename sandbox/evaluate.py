"""Evaluates attempts, for the CLI, the API, the MCP tools and the loop. A study starts its own processes."""

import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from kernelloop.errors import Cancelled, InfraError, ProblemError
from kernelloop.settings import cache_folder

from ..problems.source.candidate_hints import header_warning
from ..problems.source.candidates import settled_candidate
from ..problems.spec import Problem
from .compile.builder import Builder
from .devices.inventory import Device, matching_devices
from .host.evaluation import Evaluation, EvaluatorResources
from .host.fork_server import COMPILERS, ForkServer
from .host.places import at_own_files
from .host.warm_judges import WarmJudges
from .isolation.launcher import LAUNCHER
from .isolation.layers import require_confined_files
from .machine_faults import DiskFull, has_room
from .options import Options, Stage, resolve_options
from .verdict import Notice, ProblemReport, Verdict, verdict_for


class Evaluator:
    """Safe to share between threads: builds and checks on a GPU run side by side, and timing takes turns."""

    def __init__(self, cache: Path | None = None, *, warm: bool = False) -> None:
        """With `warm`, the fork parent imports more: a slower start, and quicker attempts."""
        if sys.platform != "linux":
            raise ProblemError("Judging needs Linux. Use a Linux machine's devices with --server URL.", "not_linux")
        self._warm = warm
        self._root = Path(tempfile.mkdtemp(prefix="kernelloop-")).resolve()
        self._builder = Builder(cache or cache_folder())
        self._judges = WarmJudges()
        self._forks: dict[str, ForkServer] = {}
        self._holding = ExitStack()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, kind: str) -> None:
        """Begins to import torch for `cpu` or `cuda` attempts, and returns at once."""
        with self._lock:
            if kind not in self._forks:
                preloads = (*COMPILERS, "scipy.stats") if self._warm else ()
                self._forks[kind] = self._holding.enter_context(ForkServer.held(kind, self._root, preloads))
                # Not for the CPU, whose first attempts would be timed beside the compiler.
                if self._warm and kind == "cuda":
                    threading.Thread(target=self._precompile_headers, daemon=True).start()

    def _precompile_headers(self) -> None:
        # The first build meets the same error, and reports it.
        with suppress(InfraError, OSError):
            self._builder.warm_up(cuda=True)

    def evaluate(
        self,
        problem: Problem,
        source: str,
        options: Options,
        *,
        cancel: threading.Event | None = None,
        on_stage: Callable[[Stage], None] | None = None,
    ) -> Verdict:
        """Builds, checks and times a candidate.

        Every failure is a verdict: a cancelled attempt is an `infra_error` with the code `cancelled`.
        """
        return self._evaluate(problem, source, options, lambda: matching_devices(options.device), cancel, on_stage)

    def prebuild(self, problem: Problem, source: str, options: Options, arch: str) -> Verdict:
        """Fills the cache for a GPU of this architecture, which this machine need not have."""
        distant = Device("cuda:0", "cuda", f"a GPU of compute capability {arch}", arch)
        return self._evaluate(problem, source, options.model_copy(update={"stop_after": "build"}), lambda: [distant])

    def describe(self, problem: Problem, options: Options) -> ProblemReport:
        try:
            with self._attempt(problem, options, matching_devices(options.device)) as attempt:
                return attempt.describe()
        except Exception as error:
            return ProblemReport.of_failure(error)

    def close(self) -> None:
        self._judges.close()
        self._holding.close()
        self._forks.clear()
        LAUNCHER.stop()
        shutil.rmtree(self._root, ignore_errors=True)

    def _evaluate(
        self,
        problem: Problem,
        source: str,
        options: Options,
        find_devices: Callable[[], list[Device]],
        cancel: threading.Event | None = None,
        on_stage: Callable[[Stage], None] | None = None,
    ) -> Verdict:
        attempt = None
        try:
            source = settled_candidate(source)
            options = resolve_options(problem, source, options)
            devices = find_devices()
            with self._attempt(problem, options, devices, cancel, on_stage) as attempt:
                verdict = at_own_files(attempt.evaluate(source), source)
            if mismatch := header_warning(source, devices[0].hardware):
                warnings = [*verdict.warnings, Notice(code="other_gpu", message=mismatch)]
                verdict = verdict.model_copy(update={"warnings": warnings})
        except Exception as error:
            verdict = verdict_for(Cancelled() if cancel and cancel.is_set() else error)
        verdict = attempt.with_record(verdict) if attempt else verdict
        return verdict.model_copy(update={"options": options})

    @contextmanager
    def _attempt(
        self,
        problem: Problem,
        options: Options,
        devices: list[Device],
        cancel: threading.Event | None = None,
        on_stage: Callable[[Stage], None] | None = None,
    ) -> Iterator[Evaluation]:
        require_confined_files("a problem or a candidate")
        alike = [device for device in devices if device.arch == devices[0].arch]
        self.start(alike[0].kind)
        resources = EvaluatorResources(self._root, self._forks[alike[0].kind], self._builder, self._judges)
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not has_room(self._root):
            raise DiskFull("TMPDIR")
        folder = Path(tempfile.mkdtemp(prefix="attempt-", dir=self._root))
        try:
            yield Evaluation(
                resources, problem, options, alike, folder, cancel or threading.Event(), on_stage or _ignore
            )
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _ignore(stage: Stage) -> None: ...
