"""Profiles a workload, and races versions of it against each other. Each runs in a confined process of its own."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kernelloop.capacity import usable_cores, usable_memory
from kernelloop.errors import ProblemError
from kernelloop.settings import CACHE_VARIABLE, cache_folder

from ...problems.formats.workload import ALIAS
from ...problems.spec import Problem
from ...sandbox.compile.builder import Builder
from ...sandbox.devices.inventory import matching_devices
from ...sandbox.devices.locks import DeviceLock
from ...sandbox.host.builds import AttemptBuilds
from ...sandbox.host.compiler_caches import plain_files
from ...sandbox.host.environment import environment_of
from ...sandbox.host.fork_server import COMPILERS, ForkServer
from ...sandbox.host.judges import device_policy
from ...sandbox.isolation.layers import require_confined_files
from ...sandbox.isolation.policy import users_folders
from ...sandbox.judge.timing.statistics import StoppingRule, TimedTurn, race
from ...sandbox.options import Options
from .. import workload as workload_process
from ..plans import Plan
from ..workload import messages
from ..workload.report import WorkloadProfile
from . import compile_caches
from .access import files_for_kernels
from .device_hold import DeviceHold
from .process import WorkloadFailed, WorkloadProcess, closed_on_failure
from .race import EAGER, OURS, Race
from .time_slices import TimeSlices

_MAIN = f"{workload_process.__name__}.main"
_RULE = StoppingRule(most_rounds=60, margin=0.025, seconds=8.0)
_WARM_UP_RUNS, _WARM_UP_RUNS_FOR_GRAPHS = 3, 6
_COMPILING_RUNS = 4
"""The runs that lead up to a capture have other masks and strides, for which Dynamo compiles again."""
_MANY_RUNS = 100
_SLOWDOWN = 50
"""How many times as long a run may take while each of its operators is watched, or widened."""
_COMPILING = 6
"""A run that compiles gets so many times `--timeout`."""
_CORES_FOR_A_COMPILE, _RACING_PLANS = 3, 4
_LONG_CHECK_SECONDS = 1.0
_UNCHECKABLE = "A faster model could not be checked."


class Uncheckable(ProblemError):
    """The workload's own fault, whatever kernel is tried."""

    code = "uncheckable_workload"


class WorkloadBench:
    def __init__(
        self,
        workload: Problem,
        options: Options,
        own_folder: Path | None,
        readable: Sequence[Path],
        cancel: threading.Event,
        on_wait: Callable[[], None] = lambda: None,
        models: Sequence[str] | None = None,
    ) -> None:
        """`own_folder` is where its file lies on this machine. Only the machine's owner gives that, and `readable`."""
        require_confined_files("a workload or a kernel")
        self.device = matching_devices(options.device)[0]
        self._workload, self._patience, self._cancel = workload, options.timeout, cancel
        self._backward = options.backward
        self.closing = ExitStack()
        self.folder = Path(self.closing.enter_context(tempfile.TemporaryDirectory(prefix="kernelloop-"))).resolve()
        self._copy = self.folder / "workload"
        workload.write_to(self._copy)
        (self._copy / f"{ALIAS}.py").write_text(workload.source, encoding="utf-8")
        self._file = (own_folder or self._copy) / workload.entry
        self._readable, self._env = users_folders([*filter(None, [own_folder]), *readable], models)
        self._readable_by_kernels, self._own_folder = users_folders(readable, models)[0], own_folder
        self._forks = self.closing.enter_context(ForkServer.held(self.device.kind, self.folder, (*COMPILERS, _MAIN)))
        self._builder, self._hold = Builder(cache_folder()), DeviceHold(self.device, cancel)
        self._hold.lock.on_long_wait = on_wait
        self._slices = TimeSlices(self.device)
        self.closing.callback(self._slices.close)
        self._survey: messages.Survey | None = None
        self._eager: WorkloadProcess | None = None
        self._is_timed = self._was_check_long = False

    def close(self) -> None:
        self.closing.close()

    @property
    def survey(self) -> messages.Survey:
        """There is one after `take_survey` or `profile`."""
        assert self._survey
        return self._survey

    @property
    def room_for_compiling(self) -> int:
        """For how many plans at once the cores and the device's memory suffice."""
        return max(min(usable_cores() // _CORES_FOR_A_COMPILE, self.spare_copies - 1), 1)

    @property
    def spare_copies(self) -> int:
        """How many processes with the model the device's memory holds, beside those of a race."""
        free = (self.device.memory_bytes or usable_memory()) - max(self.survey.checking_bytes, 2**30)
        return max(free // max(self.survey.memory_bytes, 2**30) - _RACING_PLANS, 0)

    def take_survey(self) -> None:
        """Learn what a few plain runs show of the workload, unless that is known."""
        if self._survey is None:
            with self._hold.timing():
                self._profiler = self._spawn(for_kernel=False)
                self._open(self._profiler, self._patience)
                reply = self._profiler.ask(messages.SurveyWorkload(), self._patience, runs=_MANY_RUNS)
            self._survey = survey = _parsed(messages.Survey, reply)
            self._hold.needed_bytes = survey.checking_bytes + survey.memory_bytes
            if self._own_folder:
                needed = [*map(Path, survey.opened), *(self._own_folder / name for name in self._workload.files)]
                self._readable_by_kernels += files_for_kernels(self._own_folder, needed, self._readable)

    def profile(
        self, only: Sequence[str] = (), *, as_on_a_gpu: bool = False, is_outline: bool = False
    ) -> WorkloadProfile:
        """Its process stays for `record`, until `end_recording`. An outline is quick, and has only the times."""
        self.take_survey()
        if not self._is_timed:
            with self._in_slices(self._profiler, self._cancel):
                self._profiler.ask(messages.CountWork(), self._slow_patience, runs=_MANY_RUNS)
            with self._hold.timing():
                self._profiler.ask(messages.TimeWorkload(), self._slow_patience, runs=_MANY_RUNS)
            self._is_timed = True
        request = messages.ProfileWorkload(only=[*only], as_on_a_gpu=as_on_a_gpu, is_outline=is_outline)
        with self._in_slices(self._profiler, self._cancel):
            found = _parsed(WorkloadProfile, self._profiler.ask(request, self._slow_patience, runs=_MANY_RUNS))
        targets = [each.model_copy(update={"problem": ""}) for each in found.targets]
        return found.model_copy(update={"targets": targets, "environment": environment_of(self.device)})

    def record(self, name: str, into: Path) -> str | None:
        """Writes a target's problem to a subfolder of `into`. Returns why it failed, if it did."""
        try:
            with self._in_slices(self._profiler, self._cancel):
                failure = _parsed(str | None, self._profiler.ask(messages.RecordTarget(name=name), self._slow_patience))
        except WorkloadFailed as error:
            return f"{name} is left out, since it cannot be saved: {error}"
        written = self._profiler.scratch / "targets" / name
        for path in [] if written.parent.is_symlink() else plain_files(written):
            (moved := into / name / path.relative_to(written)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, moved)
        return None if (into / name).exists() else failure or f"{name} is left out, since it left no files."

    def end_recording(self) -> None:
        """Frees the model and the calls that the profile has kept."""
        self._profiler.close()

    def require_checkable(self) -> None:
        """Raises `Uncheckable` unless the plain model passes its own check, in a process such as a kernel gets.

        After `take_survey`. It takes the device in slices, so it may run in a thread beside `profile`.
        """
        if self.survey.obstacle:
            raise Uncheckable(f"{_UNCHECKABLE} {self.survey.obstacle}")
        try:
            with ThreadPoolExecutor(1) as pool, self._spawn(for_kernel=True) as plain, ExitStack() as slices:
                slices.enter_context(self._in_slices(plain, self._cancel))
                slices.enter_context(self._in_slices(eager := self._spawn(for_kernel=False), self._cancel))
                starting = pool.submit(self._warm_up, eager, _WARM_UP_RUNS, self._patience)
                try:
                    self._warm_up(plain, 1, self._patience)
                finally:
                    starting.result()
                self._eager = eager
                found = self._check(plain, secrets.randbits(53))
        except WorkloadFailed as failure:
            raise Uncheckable(f"{_UNCHECKABLE} {failure}") from None
        if found.fault:
            advice = "Its weights, and what it draws on import, must follow from torch's seed."
            raise Uncheckable(f"{_UNCHECKABLE} In another process, {found.fault}. {advice}")

    def accelerated(
        self,
        package: Path,
        plan: Plan | None = None,
        compile_cache: str | None = None,
        *,
        frozen_weights: bool,
        cancel: threading.Event | None = None,
    ) -> WorkloadProcess:
        """The model with a package applied, as its user would have it, and warmed up. The caller closes it.

        It takes the device in slices, so any thread may call this. Until it returns, `cancel` replaces the study's.
        """
        plan, folder = plan or Plan(), package.parent / compile_caches.FOLDER
        if compile_cache:
            folder.mkdir()
            with suppress(OSError):
                shutil.copy(compile_caches.path_of(compile_cache), folder)
        process = self._spawn(for_kernel=True, package=package)
        patience = self._patience * (_COMPILING if plan.compile_mode else 1)
        has_graphs = self.device.kind == "cuda" and plan.parts != ["kernels"]
        with closed_on_failure(process), self._in_slices(process, cancel or self._cancel):
            runs = _WARM_UP_RUNS_FOR_GRAPHS if has_graphs else _WARM_UP_RUNS
            self._warm_up(process, runs, patience, package=package, frozen_weights=frozen_weights)
        return process

    def check(self, process: WorkloadProcess, seed: int) -> messages.Agreement:
        """One run against the truth. Raises `Uncheckable` where the check cannot tell."""
        with self._hold.checking():
            return self._check(process, seed)

    def check_cover(self, process: WorkloadProcess, plan: Plan) -> messages.Agreement:
        """On the calls that are never timed. They are made until every kernel and graph has had its first call."""
        if (cover := self._cover_for(plan)).is_empty:
            return messages.Agreement()
        self._run_cover(process, plan, _WARM_UP_RUNS_FOR_GRAPHS - 1 if self.device.kind == "cuda" else 1, self._cancel)
        with self._hold.checking():
            return self._check(process, secrets.randbits(53), cover)

    def compile_cover(self, process: WorkloadProcess, plan: Plan, cancel: threading.Event) -> None:
        """Does the compiling that `check_cover` would wait for. Any thread may call this, as with `accelerated`."""
        if not self._cover_for(plan).is_empty:
            with closed_on_failure(process):
                self._run_cover(process, plan, _COMPILING_RUNS, cancel)

    def compile_cache_of(self, process: WorkloadProcess) -> str | None:
        """Keeps it, and returns its digest."""
        with self._in_slices(process, self._cancel):
            process.ask(messages.SendCompileCache(), self._patience)
        return compile_caches.keep_compile_cache(process.descriptors[0]) if process.descriptors else None

    def race(self, ours: WorkloadProcess, others: Mapping[str, WorkloadProcess]) -> Race:
        """In turns with eager and the `others`, on new seeds. Every run of `ours` is checked, unless it trains."""
        with self._hold.timing():
            processes = {EAGER: self._plain(), OURS: ours, **others}
            found, seeds = Race({name: [] for name in processes}), [secrets.randbits(53)]

            for _ in range(2 * self.survey.trains):
                with self._hold.between_timings():
                    if found.note(self._check(ours, secrets.randbits(53))).fault:
                        return found

            def take_turn(name: str) -> TimedTurn:
                try:
                    return TimedTurn(self._run(processes[name], seeds[-1]))
                except WorkloadFailed as failure:
                    found.failures |= {name: str(failure)} if name in others else {}
                    raise

            for is_settled in found.until_a_rival_fails(race(found.turns, OURS, take_turn, _RULE)):
                if not self.survey.trains:
                    agreement, late = self._agreement(ours, thorough=len(seeds) == 1)
                    found.turns[OURS][-1] = TimedTurn(found.turns[OURS][-1].seconds + late)
                    found.note(agreement)
                is_decided = is_settled and len(seeds) >= _RULE.fewest_rounds
                if found.agreement.fault or is_decided or (len(seeds) >= 3 and found.is_far_behind()):
                    break
                seeds.append(secrets.randbits(53))
        return found

    def counts(self, process: WorkloadProcess) -> messages.CallCounts:
        return _parsed(messages.CallCounts, process.ask(messages.CountCalls(), self._patience))

    def peak_bytes(self, process: WorkloadProcess) -> int:
        with self._hold.timing():
            return _parsed(int, process.ask(messages.MeasureMemory(), self._slow_patience))

    def shares(self, process: WorkloadProcess, names: Sequence[str]) -> dict[str, float]:
        with self._hold.timing():
            return _parsed(
                dict[str, float], process.ask(messages.TimeTargets(names=[*names]), self._slow_patience, runs=8)
            )

    @property
    def _slow_patience(self) -> float:
        return self._patience + _SLOWDOWN * (self._survey.seconds if self._survey else 0)

    def _cover_for(self, plan: Plan) -> messages.Cover:
        """Dynamo guards its own sizes. Whether a fixed cache is right at another length shows only there."""
        return self.survey.short_cover if plan.compile_mode and not plan.fixed_caches else self.survey.cover

    def _run_cover(self, process: WorkloadProcess, plan: Plan, runs: int, cancel: threading.Event) -> None:
        cover, patience = self._cover_for(plan), self._patience * (_COMPILING if plan.compile_mode else 1)
        with self._in_slices(process, cancel):
            for seed in range(runs):
                self._run(process, seed, cover, patience)

    def _plain(self) -> WorkloadProcess:
        """The process that is the eager baseline, and checks the others."""
        if self._eager is None:
            with closed_on_failure(process := self._spawn(for_kernel=False)):
                self._warm_up(process, _WARM_UP_RUNS, self._patience)
            self._eager = process
        return self._eager

    def _warm_up(self, process: WorkloadProcess, runs: int, patience: float, **how: Any) -> None:
        """Opens the workload in a new process, and runs it."""
        self._open(process, patience, **how)
        for seed in range(runs):
            self._run(process, seed, patience=patience)

    def _run(
        self, process: WorkloadProcess, seed: int, cover: messages.Cover | None = None, patience: float | None = None
    ) -> float:
        with self._replacing_if_eager(process):
            process.ask(messages.PrepareRun(seed=seed, cover=cover), self._patience)
            process.ask(messages.RunWorkload(), patience or self._patience)
        return process.seconds

    @contextmanager
    def _replacing_if_eager(self, process: WorkloadProcess) -> Iterator[None]:
        """After a failure. A GPU keeps some errors, and another's outputs can lead it into one."""
        try:
            yield
        except WorkloadFailed:
            if process is self._eager:
                self._eager = process.close()
            raise

    def _check(self, process: WorkloadProcess, seed: int, cover: messages.Cover | None = None) -> messages.Agreement:
        for each in (self._plain(), process):
            self._run(each, seed, cover or (messages.Cover(trains=True) if self.survey.trains else None))
        return self._agreement(process, thorough=True, is_timed=False)[0]

    def _agreement(
        self, ours: WorkloadProcess, *, thorough: bool, is_timed: bool = True
    ) -> tuple[messages.Agreement, float]:
        """On the last run of each. Also the seconds of work that was put off until the outputs were asked for."""
        eager = self._plain()
        for process in (eager, ours) if is_timed else (ours,):
            with self._replacing_if_eager(process):
                process.ask(messages.SendTranscript(), self._patience)
        late, request = max(ours.seconds - 3 * eager.seconds - 0.002, 0), messages.CheckTranscript(thorough=thorough)
        # A router's ties make every check a thorough one, and all compiling and judging would stand still meanwhile.
        gives_way = is_timed and (thorough or self._was_check_long)
        with self._replacing_if_eager(eager), self._hold.between_timings() if gives_way else nullcontext():
            found = _parsed(messages.Agreement, eager.ask(request, self._slow_patience, ours.descriptors, runs=8))
            self._was_check_long = eager.seconds > _LONG_CHECK_SECONDS
        if found.cannot_tell:
            advice = "Use a wider type, or inputs on which the model is less chaotic."
            raise Uncheckable(f"The check cannot tell right from wrong: {found.cannot_tell}. {advice}")
        return found, late

    def _spawn(self, *, for_kernel: bool, package: Path | None = None) -> WorkloadProcess:
        scratch, libraries = (Path(tempfile.mkdtemp(prefix=name, dir=self.folder)) for name in ("scratch-", "built-"))
        own = [self._copy, libraries, *([package.parent] if package else [])]
        env = self._env | ({CACHE_VARIABLE: str(package.parent)} if package else {})
        readable = self._readable_by_kernels if for_kernel else self._readable
        policy = device_policy(self.device, scratch, [*own, *readable])
        # A profile leaves the weights of every target in its folder.
        disk_bytes, listable = (
            policy.disk_bytes if self._survey else None,
            [*map(str, filter(None, [self._own_folder]))],
        )
        policy = replace(policy, env=policy.env | env, disk_bytes=disk_bytes, listable=listable * for_kernel)
        child = self._forks.spawn(policy, _MAIN)
        process = WorkloadProcess(child, scratch, self._builds(libraries, self._hold.lock, self._cancel), self._cancel)
        self.closing.callback(process.close)
        return process

    def _builds(self, folder: Path, lock: DeviceLock, cancel: threading.Event) -> AttemptBuilds:
        return AttemptBuilds(self._builder, folder, lock, self.device.arch, "fast", cancel)

    def _open(self, process: WorkloadProcess, patience: float, **how: Any) -> None:
        request = messages.OpenWorkload(
            file=self._file,
            copy_folder=self._copy,
            device=self.device.kind,
            survey=self._survey,
            backward=self._backward,
            **how,
        )
        process.startup_seconds = _parsed(float, process.ask(request, 3 * patience))

    @contextmanager
    def _in_slices(self, process: WorkloadProcess, cancel: threading.Event) -> Iterator[None]:
        """Its builds get a lock of their own meanwhile, since the study's is another thread's."""
        own = process.builds, process.cancel
        process.builds = self._builds(process.builds.folder, DeviceLock([self.device], cancel), cancel)
        process.cancel = cancel
        try:
            with self._slices.sharing(process):
                yield
        finally:
            process.builds, process.cancel = own


def _parsed(kind: Any, reply: object) -> Any:
    try:
        return TypeAdapter(kind).validate_python(reply)
    except ValidationError:
        raise WorkloadFailed("Its process sent a reply that makes no sense.") from None
