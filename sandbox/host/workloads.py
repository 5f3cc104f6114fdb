"""Profiles a workload, and races versions of it against each other. Each runs in a confined process of its own."""

import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kernelloop.settings import cache_folder

from ...problems.formats.workload import ALIAS
from ...problems.spec import Problem, ProblemSettings
from ..compile.builder import Builder
from ..devices.inventory import matching_devices
from ..devices.locks import DeviceLock
from ..isolation.policy import users_folders
from ..judge.timing.statistics import TimedTurn, estimate, to_speedup, typical_seconds
from ..options import Options
from ..verdict import Speedup
from ..workload import messages
from ..workload.report import WorkloadProfile
from .builds import AttemptBuilds
from .compiled_baseline import CompiledBaseline
from .compiler_caches import plain_files
from .environment import environment_of
from .fork_server import ForkServer
from .judges import device_policy
from .workload_processes import WorkloadFailed, WorkloadProcess

EAGER = "eager"
_FEWEST_ROUNDS, _MOST_ROUNDS, _RACE_SECONDS = 8, 60, 25.0
_WARM_UP_RUNS = 3
_PROCESS_NOISE = 0.01
"""Two processes that run the same code differ by about this much, however long they are timed."""


@dataclass
class Race:
    turns: dict[str, list[TimedTurn]]
    agreement: messages.Agreement = field(default_factory=messages.Agreement)
    """The first fault, or else the largest error."""

    def speedup(self, name: str, over: str) -> Speedup:
        return to_speedup(estimate(self.turns[over], self.turns[name]), _PROCESS_NOISE)

    def seconds(self, name: str) -> float:
        return typical_seconds(self.turns[name])


class WorkloadBench:
    def __init__(
        self,
        workload: Problem,
        options: Options,
        own_folder: Path | None,
        readable: Sequence[Path],
        cancel: threading.Event,
    ) -> None:
        """`own_folder` is where its file lies on this machine. Only the machine's owner gives that, and `readable`."""
        self.device = matching_devices(options.device)[0]
        self._workload, self._patience, self._cancel = workload, options.timeout, cancel
        self._closing = ExitStack()
        self.folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="kernelloop-"))).resolve()
        self._copy = self.folder / "workload"
        workload.write_to(self._copy)
        (self._copy / f"{ALIAS}.py").write_text(workload.source, encoding="utf-8")
        self._file = (own_folder or self._copy) / workload.entry
        self._readable, self._env = users_folders([*filter(None, [own_folder]), *readable])
        self._forks = ForkServer(self.device.kind, self.folder, warm=False)
        self._closing.callback(self._forks.close)
        self._builder, self._lock = Builder(cache_folder()), DeviceLock([self.device], cancel)
        self._eager: WorkloadProcess | None = None

    def close(self) -> None:
        self._closing.close()

    def profile(self, into: Path, only: Sequence[str] = ()) -> WorkloadProfile:
        """Each target's problem is written to a subfolder of `into`."""
        with self._holding_the_device():
            process = self._start()
            found = _parsed(WorkloadProfile, process.ask(messages.ProfileWorkload(only=[*only]), 20 * self._patience))
            process.close()
        targets = []
        for target in found.targets:
            written = process.scratch / "targets" / target.name
            files = [] if written.parent.is_symlink() else plain_files(written)
            for path in files:
                (moved := into / target.name / path.relative_to(written)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, moved)
            targets.append(target.model_copy(update={"problem": str((into / target.name).absolute()) if files else ""}))
        return found.model_copy(update={"targets": targets, "environment": environment_of(self.device)})

    def accelerated(self, package: Path, *, frozen_weights: bool) -> WorkloadProcess:
        """The model with an export applied, as its user would have it. The caller closes it."""
        with self._holding_the_device():
            return self._warmed_up(self._start(package=package, frozen_weights=frozen_weights))

    def compiled(self, modes: Sequence[str]) -> dict[str, WorkloadProcess | WorkloadFailed]:
        """Under each mode of `torch.compile`, all compiled at once. What that makes is kept for the next time."""
        with self._holding_the_device(), ThreadPoolExecutor() as pool:
            return dict(zip(modes, pool.map(self._compiled, modes), strict=True))

    def race(self, ours: WorkloadProcess, others: Mapping[str, WorkloadProcess]) -> Race:
        """In turns with eager and the `others`, on new seeds. Every output of `ours`, which is named '', is checked."""
        with self._holding_the_device():
            self._eager = eager = self._eager or self._warmed_up(self._start())
            contenders = [*{EAGER: eager, "": ours, **others}.items()]
            race, spent = Race({name: [] for name, _ in contenders}), 0.0
            while not (race.agreement.fault or _is_settled(race, spent)):
                start, request = time.monotonic(), messages.RunWorkload(seed=secrets.randbits(53))
                contenders.append(contenders.pop(0))
                for name, process in contenders:
                    process.ask(request, self._patience)
                    race.turns[name].append(TimedTurn(process.seconds))
                spent += time.monotonic() - start
                self._check_outputs(race, ours, eager)
        return race

    def counts(self, process: WorkloadProcess) -> messages.CallCounts:
        return _parsed(messages.CallCounts, process.ask(messages.CountCalls(), self._patience))

    def shares(self, process: WorkloadProcess, names: Sequence[str]) -> dict[str, float]:
        with self._holding_the_device():
            return _parsed(dict[str, float], process.ask(messages.TimeTargets(names=[*names]), 6 * self._patience))

    def _compiled(self, mode: str) -> WorkloadProcess | WorkloadFailed:
        named = Problem(name=mode, format=mode, entry=self._workload.entry, files=self._workload.files)
        kept = CompiledBaseline(self._builder.cache, named, ProblemSettings(), self.device)
        try:
            process = self._warmed_up(self._start(compile_mode=mode, kept=kept))
        except WorkloadFailed as failure:
            return failure
        self._closing.callback(lambda: (process.close(), kept.save(process.scratch)))
        return process

    def _check_outputs(self, race: Race, ours: WorkloadProcess, eager: WorkloadProcess) -> None:
        for process in (eager, ours):
            process.ask(messages.SendOutputs(), self._patience)
        # Work that was put off until the outputs were asked for counts too.
        if (late := ours.seconds - 3 * eager.seconds - 0.002) > 0:
            race.turns[""][-1] = TimedTurn(race.turns[""][-1].seconds + late)
        found = _parsed(messages.Agreement, eager.ask(messages.CompareOutputs(), 10 * self._patience, ours.descriptors))
        if found.fault or found.error >= race.agreement.error:
            race.agreement = found

    def _start(self, kept: CompiledBaseline | None = None, **how: Any) -> WorkloadProcess:
        scratch, libraries = (Path(tempfile.mkdtemp(prefix=name, dir=self.folder)) for name in ("scratch-", "built-"))
        if kept:
            kept.restore(scratch)
        own = [self._copy, libraries, *([how["package"].parent] if "package" in how else [])]
        policy = device_policy(self.device, scratch, [*own, *self._readable])
        # A profile leaves the weights of every target in its folder.
        policy = replace(policy, env=policy.env | self._env, disk_bytes=policy.disk_bytes if how else None)
        builds = AttemptBuilds(self._builder, libraries, self._lock, self.device.arch, "fast", self._cancel)
        process = WorkloadProcess(self._forks.spawn(policy, "workload"), scratch, builds, self._cancel)
        self._closing.callback(process.close)
        request = messages.OpenWorkload(file=self._file, copy_folder=self._copy, device=self.device.kind, **how)
        with _closed_on_failure(process):
            process.ask(request, 3 * self._patience)
        return process

    def _warmed_up(self, process: WorkloadProcess) -> WorkloadProcess:
        with _closed_on_failure(process):
            for seed in range(_WARM_UP_RUNS):
                process.ask(messages.RunWorkload(seed=seed), self._patience)
        return process

    @contextmanager
    def _holding_the_device(self) -> Iterator[None]:
        self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()


@contextmanager
def _closed_on_failure(process: WorkloadProcess) -> Iterator[None]:
    try:
        yield
    except BaseException:
        process.close()
        raise


def _is_settled(race: Race, spent: float) -> bool:
    """By how narrow the intervals are, and never by where they lie: that would let luck end a race."""
    if (rounds := len(race.turns[""])) < _FEWEST_ROUNDS:
        return False
    margins = [estimate(turns, race.turns[""]).margin for name, turns in race.turns.items() if name]
    return max(margins) < 0.025 or rounds >= _MOST_ROUNDS or spent > _RACE_SECONDS


def _parsed(kind: Any, reply: object) -> Any:
    try:
        return TypeAdapter(kind).validate_python(reply)
    except ValidationError:
        raise WorkloadFailed("Its process sent a reply that makes no sense.") from None
