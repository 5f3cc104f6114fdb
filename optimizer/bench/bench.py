"""Profiles a workload, and races versions of it against each other. Each runs in a confined process of its own."""

import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kernelloop.errors import ProblemError
from kernelloop.settings import cache_folder

from ...problems.formats.workload import ALIAS
from ...problems.spec import Problem, ProblemSettings
from ...sandbox.compile.builder import Builder
from ...sandbox.devices.inventory import matching_devices
from ...sandbox.devices.locks import DeviceLock
from ...sandbox.host.builds import AttemptBuilds
from ...sandbox.host.compiled_baseline import CompiledBaseline
from ...sandbox.host.compiler_caches import plain_files
from ...sandbox.host.environment import environment_of
from ...sandbox.host.fork_server import ForkServer
from ...sandbox.host.judges import device_policy
from ...sandbox.isolation.layers import require_confined_files
from ...sandbox.isolation.policy import users_folders
from ...sandbox.judge.timing.statistics import StoppingRule, TimedTurn, estimate, race, to_speedup, typical_seconds
from ...sandbox.options import Options
from ...sandbox.times import Speedup
from .. import workload as workload_process
from ..workload import messages
from ..workload.report import WorkloadProfile
from .access import files_for_kernels
from .process import WorkloadFailed, WorkloadProcess, closed_on_failure

EAGER, OURS = "eager", "ours"
_RULE = StoppingRule(most_rounds=60, margin=0.025, seconds=8.0)
_WARM_UP_RUNS, _WARM_UP_RUNS_FOR_GRAPHS = 3, 6
_MANY_RUNS = 100
_SLOWDOWN = 50
"""How many times as long a run may take while each of its operators is watched, or widened."""
_UNCHECKABLE = "A faster model could not be checked."
_PROCESS_NOISE = 0.01
"""Two processes that run the same code differ by about this much, however long they are timed."""


@dataclass
class Race:
    turns: dict[str, list[TimedTurn]]
    agreement: messages.Agreement = field(default_factory=messages.Agreement)
    """The first fault, or else the largest error and the widest bound."""

    def speedup(self, name: str, over: str) -> Speedup:
        return to_speedup(estimate(self.turns[over], self.turns[name]), _PROCESS_NOISE)

    def seconds(self, name: str) -> float:
        return typical_seconds(self.turns[name])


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
        self._closing = ExitStack()
        self.folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="kernelloop-"))).resolve()
        self._copy = self.folder / "workload"
        workload.write_to(self._copy)
        (self._copy / f"{ALIAS}.py").write_text(workload.source, encoding="utf-8")
        self._file = (own_folder or self._copy) / workload.entry
        self._readable, self._env = users_folders([*filter(None, [own_folder]), *readable], models)
        self._readable_by_kernels, self._own_folder = users_folders(readable, models)[0], own_folder
        self._forks = ForkServer(self.device.kind, self.folder, warm=False)
        self._closing.callback(self._forks.close)
        self._builder, self._lock = Builder(cache_folder()), DeviceLock([self.device], cancel)
        self._lock.on_long_wait = on_wait
        self._survey: messages.Survey | None = None
        self._eager: WorkloadProcess | None = None

    def close(self) -> None:
        self._closing.close()

    def profile(self, into: Path, only: Sequence[str] = ()) -> WorkloadProfile:
        """Each target's problem is written to a subfolder of `into`."""
        with self._holding_the_device(), self._start() as process:
            self._take_survey(process)
            reply = process.ask(messages.ProfileWorkload(only=[*only]), self._slow_patience, runs=_MANY_RUNS)
        found = _parsed(WorkloadProfile, reply)
        targets = []
        for target in found.targets:
            written = process.scratch / "targets" / target.name
            files = [] if written.parent.is_symlink() else plain_files(written)
            for path in files:
                (moved := into / target.name / path.relative_to(written)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, moved)
            targets.append(target.model_copy(update={"problem": str((into / target.name).absolute()) if files else ""}))
        return found.model_copy(update={"targets": targets, "environment": environment_of(self.device)})

    def require_checkable(self) -> None:
        """Raises `Uncheckable` unless the plain model passes its own check, in a process such as a kernel gets."""
        with self._holding_the_device():
            if self._survey is None:
                with self._start() as process:
                    self._take_survey(process)
            assert self._survey
            if self._survey.obstacle:
                raise Uncheckable(f"{_UNCHECKABLE} {self._survey.obstacle}")
            try:
                with self._start(for_kernel=True) as plain:
                    found = self._check(plain, secrets.randbits(53))
            except WorkloadFailed as failure:
                raise Uncheckable(f"{_UNCHECKABLE} {failure}") from None
        if found.fault:
            advice = "Its weights, and what it draws on import, must follow from torch's seed."
            raise Uncheckable(f"{_UNCHECKABLE} In another process, {found.fault}. {advice}")

    def accelerated(self, package: Path, *, frozen_weights: bool, cuda_graphs: bool = False) -> WorkloadProcess:
        """The model with an export applied, as its user would have it. The caller closes it."""
        with self._holding_the_device():
            process = self._start(for_kernel=True, package=package, frozen_weights=frozen_weights)
            return self._warmed_up(process, _WARM_UP_RUNS_FOR_GRAPHS if cuda_graphs else _WARM_UP_RUNS)

    def check(self, process: WorkloadProcess, seed: int) -> messages.Agreement:
        """One run against the truth. Raises `Uncheckable` where the check cannot tell."""
        with self._holding_the_device():
            return self._check(process, seed)

    def compiled(self, modes: Sequence[str]) -> dict[str, WorkloadProcess | WorkloadFailed]:
        """Under each mode of `torch.compile`, all compiled at once. What that makes is kept for the next time."""
        with self._holding_the_device(), ThreadPoolExecutor() as pool:
            return dict(zip(modes, pool.map(self._compiled, modes), strict=True))

    def race(self, ours: WorkloadProcess, others: Mapping[str, WorkloadProcess]) -> Race:
        """In turns with eager and the `others`, on new seeds. Every run of `ours` is checked."""
        with self._holding_the_device():
            processes = {EAGER: self._plain(), OURS: ours, **others}
            found, seeds = Race({name: [] for name in processes}), [secrets.randbits(53)]

            def take_turn(name: str) -> TimedTurn:
                return TimedTurn(self._run(processes[name], seeds[-1]))

            for is_settled in race(found.turns, OURS, take_turn, _RULE):
                agreement, late = self._agreement(ours, thorough=len(seeds) == 1)
                found.turns[OURS][-1] = TimedTurn(found.turns[OURS][-1].seconds + late)
                widest = {x: max(getattr(agreement, x), getattr(found.agreement, x)) for x in ("error", "bound")}
                found.agreement = agreement.model_copy(update=widest)
                if agreement.fault or (is_settled and len(seeds) >= _RULE.fewest_rounds):
                    break
                seeds.append(secrets.randbits(53))
        return found

    def counts(self, process: WorkloadProcess) -> messages.CallCounts:
        return _parsed(messages.CallCounts, process.ask(messages.CountCalls(), self._patience))

    def shares(self, process: WorkloadProcess, names: Sequence[str]) -> dict[str, float]:
        with self._holding_the_device():
            return _parsed(
                dict[str, float], process.ask(messages.TimeTargets(names=[*names]), self._slow_patience, runs=8)
            )

    def _compiled(self, mode: str) -> WorkloadProcess | WorkloadFailed:
        named = Problem(name=mode, format=mode, entry=self._workload.entry, files=self._workload.files)
        kept = CompiledBaseline(self._builder.cache, named, ProblemSettings(), self.device)
        try:
            process = self._warmed_up(self._start(compile_mode=mode, kept=kept))
        except WorkloadFailed as failure:
            return failure
        self._closing.callback(lambda: (process.close(), kept.save(process.scratch)))
        return process

    @property
    def _slow_patience(self) -> float:
        return self._patience + _SLOWDOWN * (self._survey.seconds if self._survey else 0)

    def _take_survey(self, process: WorkloadProcess) -> None:
        reply = process.ask(messages.SurveyWorkload(), self._patience, runs=_MANY_RUNS)
        self._survey = survey = _parsed(messages.Survey, reply)
        if self._own_folder:
            needed = [*map(Path, survey.opened), *(self._own_folder / name for name in self._workload.files)]
            self._readable_by_kernels += files_for_kernels(self._own_folder, needed, self._readable)

    def _plain(self) -> WorkloadProcess:
        """The process that is the eager baseline, and checks the others."""
        self._eager = self._eager or self._warmed_up(self._start())
        return self._eager

    def _run(self, process: WorkloadProcess, seed: int) -> float:
        process.ask(messages.PrepareRun(seed=seed), self._patience)
        process.ask(messages.RunWorkload(), self._patience)
        return process.seconds

    def _check(self, process: WorkloadProcess, seed: int) -> messages.Agreement:
        for each in (self._plain(), process):
            self._run(each, seed)
        return self._agreement(process, thorough=True)[0]

    def _agreement(self, ours: WorkloadProcess, *, thorough: bool = False) -> tuple[messages.Agreement, float]:
        """On the last run of each. Also the seconds of work that was put off until the outputs were asked for."""
        eager = self._plain()
        for process in (eager, ours):
            process.ask(messages.SendTranscript(), self._patience)
        late, request = max(ours.seconds - 3 * eager.seconds - 0.002, 0), messages.CheckTranscript(thorough=thorough)
        try:
            found = _parsed(messages.Agreement, eager.ask(request, self._slow_patience, ours.descriptors, runs=8))
        except WorkloadFailed:
            self._eager = eager.close()  # Another's outputs may have led it into an error that the GPU keeps.
            raise
        if found.cannot_tell:
            advice = "Use a wider type, or inputs on which the model is less chaotic."
            raise Uncheckable(f"The check cannot tell right from wrong: {found.cannot_tell}. {advice}")
        return found, late

    def _start(self, kept: CompiledBaseline | None = None, *, for_kernel: bool = False, **how: Any) -> WorkloadProcess:
        scratch, libraries = (Path(tempfile.mkdtemp(prefix=name, dir=self.folder)) for name in ("scratch-", "built-"))
        if kept:
            kept.restore(scratch)
        own = [self._copy, libraries, *([how["package"].parent] if "package" in how else [])]
        readable = self._readable_by_kernels if for_kernel else self._readable
        policy = device_policy(self.device, scratch, [*own, *readable])
        # A profile leaves the weights of every target in its folder.
        disk_bytes, listable = (
            policy.disk_bytes if self._survey else None,
            [*map(str, filter(None, [self._own_folder]))],
        )
        policy = replace(policy, env=policy.env | self._env, disk_bytes=disk_bytes, listable=listable * for_kernel)
        builds = AttemptBuilds(self._builder, libraries, self._lock, self.device.arch, "fast", self._cancel)
        process = WorkloadProcess(
            self._forks.spawn(policy, f"{workload_process.__name__}.main"), scratch, builds, self._cancel
        )
        self._closing.callback(process.close)
        request = messages.OpenWorkload(
            file=self._file, copy_folder=self._copy, device=self.device.kind, survey=self._survey, **how
        )
        with closed_on_failure(process):
            process.ask(request, 3 * self._patience)
        return process

    def _warmed_up(self, process: WorkloadProcess, runs: int = _WARM_UP_RUNS) -> WorkloadProcess:
        with closed_on_failure(process):
            for seed in range(runs):
                self._run(process, seed)
        return process

    @contextmanager
    def _holding_the_device(self) -> Iterator[None]:
        self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()


def _parsed(kind: Any, reply: object) -> Any:
    try:
        return TypeAdapter(kind).validate_python(reply)
    except ValidationError:
        raise WorkloadFailed("Its process sent a reply that makes no sense.") from None
