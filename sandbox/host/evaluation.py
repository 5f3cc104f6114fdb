"""One attempt as the worker sees it: build, take the device, hand over to a judge."""

import fcntl
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from kernelloop.errors import InfraError, ProblemError
from kernelloop.settings import memory_limit

from ...problems.spec import Problem
from ..compile.builder import Builder
from ..devices.inventory import Device, is_crowded, other_users
from ..devices.locks import DeviceLock
from ..devices.tools import is_installed
from ..ipc.messages import Failure, GpuAccess, JudgeRequest
from ..isolation.handle import Finished
from ..isolation.layers import BASE_LAYERS, active_layers, missing_base_layers
from ..languages import LANGUAGES, may_build
from ..machine_faults import OUT_OF_MEMORY, DiskFull, has_room, tells_of_full_disk
from ..options import Options, Stage
from ..verdict import Notice, ProblemReport, Verdict, VerdictError
from .build_only import BuildTarget
from .builds import AttemptBuilds
from .environment import environment_of
from .first_pass import run_first_pass
from .fork_server import ForkServer
from .judges import AttemptHooks, Judge, write_problem
from .retries import blames_the_machine, is_refused_without_truth, may_be_the_machine, ran_short_of_memory
from .warm_judges import JudgeKey, WarmJudges

JudgeResult = TypeVar("JudgeResult", Verdict, ProblemReport)
_FIRST_PASS = "first-pass"


@dataclass(frozen=True)
class EvaluatorResources:
    """What the attempts of one evaluator share."""

    root: Path
    forks: ForkServer
    builder: Builder
    judges: WarmJudges


class Evaluation:
    def __init__(
        self,
        resources: EvaluatorResources,
        problem: Problem,
        options: Options,
        devices: list[Device],
        folder: Path,
        cancel: threading.Event,
        on_stage: Callable[[Stage], None],
    ) -> None:
        """`devices` are of one architecture. The first to come free is used."""
        self._resources = resources
        self._problem = problem
        self._options = options
        self._device, self._has_one_device = devices[0], len(devices) == 1
        self._folder = folder
        self._cancel = cancel
        self._on_stage = on_stage
        self._lock = DeviceLock(devices, cancel)
        self._lock.on_long_wait = lambda: self._announce("wait")
        self._announced: Stage | None = None
        self._had_it_all = False
        """Whether the judge ended with all of the device's memory to itself."""
        self._was_crowded = False
        """Whether other programs held much of that memory when its last try began."""
        self._seconds_alone = 0.0
        self._alone_since: float | None = None
        self._target = BuildTarget(self._device, options)
        self._builds = AttemptBuilds(
            resources.builder, self._subfolder("libraries"), self._lock, self._target.arch, options.build, cancel
        )
        self._secret = secrets.randbits(53) if options.seed is None else options.seed
        self._warnings: list[Notice] = []
        self._output = ""
        self._candidate_end: Finished | None = None
        self._tidying: threading.Thread | None = None
        self._starting_judge: threading.Thread | None = None
        self._seconds: dict[str, float] = {}
        self._stage: tuple[Stage, float] | None = None

    def evaluate(self, source: str) -> Verdict:
        with self._detecting_machine_faults():
            verdict = self._build_ahead(source) or self._check(source)
            if may_be_the_machine(verdict):
                self._raise_machine_fault()
            if blames_the_machine(verdict) and self._candidate_end:
                verdict = self._check(source)
                if may_be_the_machine(verdict):
                    self._raise_machine_fault()
            return verdict

    @contextmanager
    def _detecting_machine_faults(self) -> Iterator[None]:
        """Raises the machine's fault, such as a full disk, in place of an error that it has caused."""
        try:
            yield
        except (VerdictError, ProblemError, OSError) as error:
            if tells_of_full_disk(str(error)):
                raise DiskFull("TMPDIR") from error
            self._raise_machine_fault()
            raise

    def _raise_machine_fault(self) -> None:
        self._await_tidying()
        if not self._folder.exists():
            raise InfraError("The attempt's folder under TMPDIR was deleted while it ran.", "folder_lost")
        if (self._candidate_end and self._candidate_end.met_full_disk) or not has_room(self._folder):
            raise DiskFull("TMPDIR")

    def _check(self, source: str) -> Verdict:
        self._candidate_end = None
        verdict = self._judged(Verdict, source)
        if self._was_crowded and is_refused_without_truth(verdict):
            cause = "Other programs hold too much of the GPU's memory to tell whether the candidate is right."
            raise InfraError(f"{cause} {verdict.feedback}", OUT_OF_MEMORY)
        if verdict.code == "build_failed" and self._builds.any_failed:
            return self._builds.compile_error(source)
        if self._builds.built_cuda and self._device.kind == "cpu":
            return self._target.verdict(source, self._builds.reports)
        if self._builds.any_failed:
            self._warnings.append(self._builds.swallowed_failure(source))
        if self._device.kind == "cpu" and _ran_triton(verdict, source):
            message = "Without a GPU, Triton runs in its interpreter. The time says nothing of the kernel."
            self._warnings.append(Notice(code="triton_interpreted", message=message))
        return verdict

    def describe(self) -> ProblemReport:
        with self._detecting_machine_faults():
            report = self._judged(ProblemReport, None)
        return report.model_copy(update={"environment": environment_of(self._device)})

    def with_record(self, verdict: Verdict) -> Verdict:
        """Adds what the worker knows first-hand."""
        self._enter(None)
        if missing := missing_base_layers():
            needs = "; ".join(f"{layer} {BASE_LAYERS[layer]}" for layer in missing)
            self._warnings.append(Notice(code="weak_isolation", message=f"The sandbox is incomplete: {needs}."))
        record = {
            "warnings": [*verdict.warnings, *self._warnings, *self._target.warnings],
            "builds": [*self._builds.reports, *self._target.reports],
            "output": self._output,
            "seed": self._secret,
            "environment": environment_of(self._device),
            "seconds": {stage: round(seconds, 3) for stage, seconds in self._seconds.items()},
            "seconds_alone": round(self._seconds_alone, 3),
        }
        return verdict.model_copy(update=record)

    def _build_ahead(self, source: str) -> Verdict | None:
        """A verdict, if the attempt ends here."""
        only_build, has_triton = self._target.ends_with_build(source), self._target.compiles_triton(source)
        if not (only_build or has_triton or may_build(source)):
            return None
        self._enter("build")
        if self._has_one_device and not only_build:
            start = partial(self._new_judge, early=True)
            self._starting_judge = self._resources.judges.expect(self._judge_key(), self._device, start)
        staged = write_problem(
            self._problem, self._options.problem_settings(), self._device, self._subfolder("problem")
        )
        scratch = self._subfolder(_FIRST_PASS)
        with self._lock.compiling() if has_triton else nullcontext():
            failure = run_first_pass(
                self._resources.forks,
                staged,
                source,
                self._target.prepare(source, scratch),
                self._builds,
                scratch,
                self._options.timeout,
                self._cancel,
            )
        self._target.collect(source, scratch)
        if failure and self._builds.reports and not self._builds.reports[-1].ok and failure.code == "build_failed":
            return self._builds.compile_error(source)
        if failure and has_triton and failure.code == "triton_error":
            return _refusal(failure)
        no_gpu = self._builds.built_cuda and self._device.kind == "cpu"
        if not only_build and not no_gpu:
            return None
        if self._builds.any_failed and not self._builds.built_cuda:
            return self._builds.compile_error(source)
        if failure and failure.status != "runtime_error":
            return _refusal(failure)
        return self._target.verdict(source, self._builds.reports, failure)

    def _judged(self, kind: type[JudgeResult], source: str | None) -> JudgeResult:
        """Has the judge do its work. If that runs out of GPU memory beside other attempts, it is done again alone.

        The second try starts after all attempts in progress have finished, and before any other starts.
        """
        if self._device.kind == "cuda":
            try:
                result = kind.model_validate_json(self._ask_judge(source, alone=False))
                if not (is_refused_without_truth(result) if self._had_it_all else ran_short_of_memory(result)):
                    return result
            except VerdictError as error:
                if self._had_it_all or not ran_short_of_memory(error.verdict):
                    raise
        return kind.model_validate_json(self._ask_judge(source, alone=True))

    def _hold(self, access: GpuAccess, slices: int) -> None:
        self._count_time_alone()
        with self._waiting():
            if access == "alone":
                self._lock.acquire()
                self._resources.judges.close(self._device)
            else:
                if access == "reserved":
                    self._lock.reserve()
                elif slices > self._lock.slices:
                    self._lock.acquire(alone=False, slices=slices)
                self._lock.compute({"none": None, "timing": fcntl.LOCK_EX}.get(access, fcntl.LOCK_SH))
        self._alone_since = time.monotonic() if access in ("timing", "alone") else None

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Counts the time inside as waiting, and not towards the current stage.

        A wait is announced only if it lasts.
        """
        start = time.monotonic()
        yield
        if self._stage:
            waited = time.monotonic() - start
            self._stage = (self._stage[0], self._stage[1] + waited)
            self._seconds["wait"] = self._seconds.get("wait", 0) + waited
            self._announce(self._stage[0])

    def _count_time_alone(self) -> None:
        if self._alone_since is not None:
            self._seconds_alone += time.monotonic() - self._alone_since
        self._alone_since = None

    def _announce(self, stage: Stage) -> None:
        if stage != self._announced:
            self._announced = stage
            self._on_stage(stage)

    def _ask_judge(self, source: str | None, *, alone: bool) -> str:
        self._enter("wait")
        self._await_tidying()
        self._resources.forks.wait_until_ready()
        while self._starting_judge and self._starting_judge.is_alive() and not self._cancel.is_set():
            self._starting_judge.join(0.1)
        needs_all_memory = alone and self._device.kind == "cuda"
        self._device = self._lock.acquire_vacant() if needs_all_memory else self._lock.acquire(alone=alone)
        self._alone_since = time.monotonic() if alone else None
        try:
            self._enter("check")
            if needs_all_memory:
                self._resources.judges.close(self._device)
            self._was_crowded = alone and is_crowded(self._device)
            return self._run_judge(source, alone=alone)
        except BaseException:
            self._await_tidying()
            self._leave_device()
            raise

    def _run_judge(self, source: str | None, *, alone: bool) -> str:
        """Sends the request to a warm or new judge, and returns its result as JSON.

        On a shared GPU the result does not wait for the candidate's CUDA context to end, but its memory slices stay
        taken until then.
        """
        resources, key = self._resources, self._judge_key()
        judge = resources.judges.take(key) or self._new_judge()
        request = JudgeRequest(
            staged=judge.staged,
            options=self._options,
            source=source,
            secret=self._secret,
            environment=environment_of(self._device),
            memory_bytes=memory_limit(),
            alone=alone,
            traits=resources.judges.traits(key),
            can_count="namespaces" in active_layers() and is_installed("counted"),
        )
        hooks = AttemptHooks(
            self._builds,
            self._folder / _FIRST_PASS,
            self._cancel,
            self._enter,
            self._note_end,
            self._hold,
            self._lock.is_wanted,
        )
        try:
            result = judge.run(request, hooks)
            self._output, is_alone = judge.candidate_output() or self._output, self._lock.is_alone
            self._tidying = resources.judges.keep(key, judge, self._device, hooks, then=self._leave_device)
        except BaseException:
            self._output = judge.close() or self._output
            raise
        if is_alone:
            self._await_tidying()
        return result

    def _judge_key(self) -> JudgeKey:
        return self._problem.digest, self._options.problem_settings().model_dump_json(), self._device.name

    def _new_judge(self, *, early: bool = False) -> Judge:
        resources, settings = self._resources, self._options.problem_settings()
        return Judge(
            resources.forks, resources.root, resources.builder.cache, self._problem, settings, self._device, early=early
        )

    def _leave_device(self) -> None:
        self._count_time_alone()
        self._had_it_all = self._lock.is_alone and not self._lock.was_shared
        self._lock.release()

    def _await_tidying(self) -> None:
        if self._tidying:
            self._tidying.join()

    def _enter(self, stage: Stage | None) -> None:
        now = time.monotonic()
        if self._stage:
            self._seconds[self._stage[0]] = self._seconds.get(self._stage[0], 0) + now - self._stage[1]
        self._stage = (stage, now) if stage else None
        is_first_timing = stage == "time" and "time" not in self._seconds
        if is_first_timing and self._device.kind == "cuda" and (others := other_users(self._device)):
            message = f"Other processes are using this GPU ({', '.join(map(str, others))}), which can distort times."
            self._warnings.append(Notice(code="gpu_shared", message=message))
        if stage:
            self._announce(stage)

    def _note_end(self, candidate: Finished) -> None:
        self._candidate_end, self._output = candidate, candidate.output

    def _subfolder(self, name: str) -> Path:
        (self._folder / name).mkdir()
        return self._folder / name


def _ran_triton(verdict: Verdict, source: str) -> bool:
    """By its profile, or by its source if it is incorrect and so has none."""
    is_profiled = any("Triton" in kernel.name for case in verdict.cases for kernel in case.kernels)
    return is_profiled or (verdict.status == "incorrect" and LANGUAGES["triton"].appears_in(source))


def _refusal(failure: Failure) -> Verdict:
    return Verdict(status=failure.status, code=failure.code, feedback=failure.message, diagnostics=failure.diagnostics)
