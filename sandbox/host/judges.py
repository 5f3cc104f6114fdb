"""The worker's side of a judge: starts it, and serves its requests."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

from kernelloop.errors import Cancelled, InfraError, KernelloopError, ProblemError

from ...problems.spec import Problem, ProblemSettings
from ..compile.cache import Cache
from ..devices.inventory import Device, spare_cores, timing_core
from ..devices.tools import wrapper_for
from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import (
    Alive,
    BuildWanted,
    Done,
    EndRunner,
    Failed,
    GpuAccess,
    Hold,
    IsDeviceWanted,
    JudgeRequest,
    NeedsTime,
    PromoteSpare,
    Rested,
    RunnerRole,
    StagedProblem,
    StageReached,
    StartRunner,
    ToWorker,
)
from ..isolation.handle import Finished
from ..isolation.policy import Policy, make_policy
from ..isolation.supervisor import SETUP_FAILED
from ..machine_faults import Killed
from ..options import Baseline, Stage
from ..verdict import Verdict, VerdictError
from .builds import AttemptBuilds
from .compiled_baseline import CompiledBaseline
from .compiler_caches import INDUCTOR_FOLDER, TRITON_FOLDER, carry_over
from .fork_server import JUDGE, Child, ForkServer, device_kind_env

_LONGEST_ATTEMPT_SECONDS = 4 * 3600
_LONGEST_REST_SECONDS = 60
_EARLY_JUDGE = f"{__package__}.early_judge"


@dataclass(frozen=True)
class AttemptHooks:
    """How a judge reaches the attempt that it is working on."""

    builds: AttemptBuilds
    first_pass: Path
    """Its scratch folder, if there was one."""
    cancel: threading.Event
    on_stage: Callable[[Stage], None]
    on_candidate_end: Callable[[Finished], None]
    hold: Callable[[GpuAccess, int], None]
    is_device_wanted: Callable[[], bool]


def write_problem(problem: Problem, settings: ProblemSettings, device: Device, folder: Path) -> StagedProblem:
    problem.write_to(folder)
    return StagedProblem(
        folder=folder,
        name=problem.name,
        format=problem.format,
        entry=problem.entry,
        files=list(problem.files),
        settings=settings,
        device=device.kind,
        timing_core=timing_core(device),
    )


def device_policy(device: Device, scratch: Path, readable: list[Path]) -> Policy:
    env = device_kind_env(device.kind) | {
        "CUDA_VISIBLE_DEVICES": device.uuid or "",
        "TRITON_CACHE_DIR": str(scratch / TRITON_FOLDER),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / INDUCTOR_FOLDER),
        "TRITON_CACHE_MANAGER": "kernelloop.sandbox.runtime.triton_cache:FlatCache",
        "KINETO_LOG_LEVEL": "6",
    }
    policy = make_policy(scratch, readable, env, gpu=device.kind == "cuda")
    # A runner moves to the timing core for its bursts, and finds no one else there.
    return replace(policy, cores=spare_cores()) if device.kind == "cuda" else policy


def await_message(channel: Channel, seconds: float, cancel: threading.Event) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    while not cancel.is_set():
        if channel.has_message(0.1):
            return channel.receive(timeout=max(deadline - time.monotonic(), 1))
        if time.monotonic() > deadline:
            raise TimeoutError
    raise Cancelled


class Judge:
    def __init__(
        self,
        forks: ForkServer,
        root: Path,
        cache: Cache,
        problem: Problem,
        settings: ProblemSettings,
        device: Device,
        *,
        early: bool = False,
    ) -> None:
        """An `early` one has no attempt yet, and must `open_device` before its first."""
        self._forks = forks
        self._device = device
        self.traits: str | None = None
        self._fit = self._at_rest = False
        self._compiled = CompiledBaseline(cache, problem, settings, device)
        self._folder = Path(tempfile.mkdtemp(prefix="judge-", dir=root))
        self._libraries = self._folder / "libraries"
        self._libraries.mkdir()
        self._runners: dict[str, tuple[Child, Path]] = {}
        self.staged = write_problem(problem, settings, device, self._folder / "problem")
        policy = self._policy([])
        # The arena counts as a file. A judge is not timed, and its context is made sooner with one queue of work.
        env = policy.env | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        self._child = forks.spawn(replace(policy, disk_bytes=None, env=env), _EARLY_JUDGE if early else JUDGE)

    @property
    def is_whole(self) -> bool:
        children = (self._child, *(runner for runner, _ in self._runners.values()))
        # A cleaner of /tmp may have been here.
        has_files = all((self.staged.folder / name).exists() for name in self.staged.files) and self._libraries.exists()
        return self._fit and has_files and not any(child.process.has_ended() for child in children)

    def open_device(self, cancel: threading.Event) -> None:
        """Has an early judge make its CUDA context. If that fails, the judge is unfit for use."""
        with suppress(Cancelled, ChannelClosed, TimeoutError, OSError):
            self._child.channel.send({"device": self._device.kind})
            await_message(self._child.channel, _LONGEST_REST_SECONDS, cancel)
            self._fit = True

    def run(self, request: JudgeRequest, hooks: AttemptHooks) -> str:
        """Returns the judge's result as JSON. It must then `rest`, or after an exception be closed."""
        patience, give_up = 2 * request.options.timeout + 30, time.monotonic() + _LONGEST_ATTEMPT_SECONDS
        channel, self._fit, self._at_rest = self._child.channel, False, False
        try:
            channel.send({"request": request.model_dump_json()})
            while True:
                received = await_message(channel, min(patience, give_up - time.monotonic()), hooks.cancel)
                match ToWorker.from_wire(received):
                    case Done() as done:
                        self.traits = done.traits
                        return done.result
                    case NeedsTime(seconds=seconds):
                        patience += seconds
                    case other:
                        self._serve(other, hooks)
        except TimeoutError:
            message = f"The reference gave no result for {patience:g} s. Raise --timeout if it is just slow."
            raise ProblemError(message, "reference_timeout") from None
        except ChannelClosed:
            raise self._death() from None
        finally:
            # The next candidate can read this folder.
            for delivered in self._libraries.iterdir():
                shutil.rmtree(delivered)

    def candidate_output(self) -> str:
        """What a candidate that is still running has printed so far."""
        return self._runners["candidate"][0].process.output_so_far() if "candidate" in self._runners else ""

    def rest(self, hooks: AttemptHooks) -> None:
        """Serves the judge while it ends the candidate's runner.

        A fault here closes the judge, and its result stands.
        """
        with suppress(KernelloopError, ChannelClosed, TimeoutError, OSError):
            while not self._at_rest:
                match ToWorker.from_wire(await_message(self._child.channel, _LONGEST_REST_SECONDS, hooks.cancel)):
                    case Rested(can_go_on=can_go_on):
                        self._fit, self._at_rest = can_go_on, True
                    case other:
                        self._serve(other, hooks)
        if not self._at_rest:
            self.close()

    def close(self) -> str:
        """Returns what a candidate that was still running had printed."""
        outputs = {role: runner.stop().output for role, (runner, _) in self._runners.items()}
        self._child.stop()
        # A judge that was cut short may have compiled only a part.
        if self._at_rest and "compile" in self._runners:
            self._compiled.save(self._runners["compile"][1])
        shutil.rmtree(self._folder, ignore_errors=True)
        return outputs.get("candidate", "")

    def _serve(self, message: ToWorker, hooks: AttemptHooks) -> None:
        channel = self._child.channel
        match message:
            case StageReached(stage=stage):
                hooks.on_stage(stage)
            case Hold(access=access, slices=slices):
                hooks.hold(access, slices)
                channel.send({})
            case IsDeviceWanted():
                channel.send({"wanted": hooks.is_device_wanted()})
            case BuildWanted(request=request):
                channel.send(hooks.builds.answer(request, self._libraries))
            case StartRunner(role=role) if role not in self._runners:
                runner = self._start_runner(role)
                if role == "candidate":
                    carry_over(hooks.first_pass, self._runners[role][1])
                channel.send({}, [runner.channel.fileno(), runner.turns.fileno()])
                runner.hang_up()
            case PromoteSpare() if "spare" in self._runners and "candidate" not in self._runners:
                self._runners["candidate"] = self._runners.pop("spare")
                carry_over(hooks.first_pass, self._runners["candidate"][1])
                channel.send({})
            case EndRunner(role=role, grace=grace) if role in self._runners:
                runner, scratch = self._runners.pop(role)
                finished = runner.process.stop(grace=grace)
                shutil.rmtree(scratch, ignore_errors=True)
                if role == "candidate":
                    hooks.on_candidate_end(finished)
                channel.send(asdict(finished))
            case Failed(verdict=verdict):
                raise VerdictError(Verdict.model_validate_json(verdict))
            case Alive():
                pass
            case _:
                raise InfraError(f"The judge made a request out of turn: {message!r:.200}")

    def _start_runner(self, role: RunnerRole) -> Child:
        policy = self._policy([] if role in get_args(Baseline) else [self._libraries])
        policy = replace(policy, answers_for_disk=role not in get_args(Baseline))
        if role == "compile":
            self._compiled.restore(Path(policy.scratch))
        if wrapper := wrapper_for(role):
            # torch's allocator would hide a tensor's end inside a larger block.
            env = policy.env | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            readable = [*policy.readable, str(Path(wrapper[0]).resolve().parents[1]), "/opt/nvidia"]
            policy = replace(policy, for_tool=True, env=env, readable=readable)
        runner = self._forks.spawn(policy, wrapper=wrapper)
        self._runners[role] = (runner, Path(policy.scratch))
        return runner

    def _policy(self, readable: list[Path]) -> Policy:
        scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=self._folder))
        return device_policy(self._device, scratch, [self.staged.folder, *readable])

    def _death(self) -> Exception:
        finished = self._child.stop()
        said = "\n".join(finished.output.splitlines()[-8:])
        if finished.limit:
            message = f"Running the problem took more than {finished.limit}. --size can make a problem smaller."
            return ProblemError(message, "resource_limit")
        if finished.was_killed or finished.returncode == SETUP_FAILED:
            return Killed(f"The judge was killed, or could not be confined.\n{said}".strip())
        message = f"The process that runs the reference ended with status {finished.returncode}.\n{said}"
        return ProblemError(message.strip(), "reference_failed")
