"""A workload's process: it does what the host asks, and sends back plain JSON."""

import importlib
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import ProblemError

from ...problems.formats.modules import new_module
from ...problems.formats.workload import ALIAS
from ...problems.tensors.seeds import seed_all
from ...runtime.tensors.tree import flatten
from ...sandbox.compile import intercept
from ...sandbox.compile.request import BuildReply, BuildRequest
from ...sandbox.ipc.channel import Channel, ChannelClosed
from ...sandbox.isolation import libc
from ...sandbox.runner.compilers import allow_autotuning
from ...sandbox.runtime.heap import LargeBlocks
from ...sandbox.runtime.torch_setup import open_device, synchronize
from . import messages
from .check import WholeModelCheck
from .failures import failure_text
from .profiling import profile_model
from .shares import measure_shares, seconds_of
from .state import SavedState, generators_in, own_holders, seed_generators
from .targets import groups_of
from .transcript import Around, Outputs, Returned, Transcriber, Transcript, from_bytes, to_bytes, transcript_of

_PROFILE_SEED, _OTHER_SEED = 1, 2


class WorkloadRunner:
    """`handle` has one method for each kind of request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.folder = self._scratch = Path.cwd()
        self._large_blocks = LargeBlocks()
        self._state: SavedState | None = None
        self._opened: set[str] = set()
        self.descriptors: list[int] = []
        """To go with the next reply."""

    @singledispatchmethod
    def handle(self, request: messages.ToWorkload) -> Any:
        raise NotImplementedError(request)

    @handle.register
    def _open(self, request: messages.OpenWorkload) -> None:
        self._device, self.folder = open_device(request.device), request.file.parent
        self._own_folders = [self.folder, request.copy_folder]
        sys.path[:0], sys.argv[:] = map(str, self._own_folders), [str(request.file)]
        with suppress(OSError):
            os.chdir(self.folder)
        if request.survey is None:
            sys.addaudithook(self._note_opened)
        intercept.install(self._ask_for_build, load=True)
        seed_all(0, self._device)
        self._workload = _import(request.file, request.copy_folder)
        seed_all(0, self._device)
        if not isinstance(model := self._workload.get_model(), torch.nn.Module):
            raise ProblemError(f"get_model() must return an nn.Module, not {type(model).__name__}.")
        self._model = model.to(self._device)
        self._groups, self._check = groups_of(model), WholeModelCheck(model, self._device, self._transcribe)
        self._generators = generators_in(self._holders())
        if request.package:
            self._accelerate(request.package, request.frozen_weights)
        if request.compile_mode:
            # A bundled kernel remembers its folder, and the cache is restored into another.
            inductor: Any = importlib.import_module("torch._inductor.config")
            inductor.bundle_triton_into_fx_graph_cache = False
            model.forward = torch.compile(model.forward, mode=request.compile_mode)
        if request.survey:
            self._transcriber = Transcriber(model, request.survey.entries)
            self._state = SavedState(self._holders(), values=True) if request.survey.restores_state else None

    @handle.register
    def _survey(self, _: messages.SurveyWorkload) -> dict[str, Any]:
        self._transcriber = Transcriber(self._model, [path for group in self._groups for path in group.instances])
        entries = {step.caller for step in self._transcribe(_OTHER_SEED)[:-1]}
        self._transcriber.remove()
        paths = [path for path, _ in self._model.named_modules() if f"model.{path}".rstrip(".") in entries]
        self._transcriber = Transcriber(self._model, paths)
        if difference := self._difference_between_runs():
            self._state = SavedState(self._holders(), values=True)
            difference = self._difference_between_runs()
        self._transcriber.remove()
        obstacle = difference and (
            f"Two runs with one seed differ: {difference}. Draw all that varies from torch, numpy or `random`, inside "
            "run(model), and not from a clock or an iterator."
        )
        files = {getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]}
        opened = sorted(x for x in self._opened | files if isinstance(x, str) and x.startswith(f"{self.folder}/"))
        found = {"entries": paths, "restores_state": self._state is not None, "obstacle": obstacle, "opened": opened}
        return messages.Survey(seconds=self._seconds, **found).model_dump()

    @handle.register
    def _profile(self, request: messages.ProfileWorkload) -> dict[str, Any]:
        folder = self._scratch / "targets"
        with torch.no_grad():
            return profile_model(self._model, self._same_run, self._device, request.only, folder).model_dump()

    @handle.register
    def _prepare_run(self, request: messages.PrepareRun) -> None:
        self._seed, self._last = request.seed, None
        self._prepare(request.seed)

    @handle.register
    def _run_once(self, _: messages.RunWorkload) -> None:
        kept = self._large_blocks.kept() if self._device.type == "cpu" else nullcontext()
        with kept, self._transcriber.recording() as calls:
            self._last = calls, self._run()
        synchronize(self._device)

    @handle.register
    def _send_transcript(self, _: messages.SendTranscript) -> None:
        assert self._last
        self.descriptors = [libc.memory_file("transcript")]
        with os.fdopen(self.descriptors[0], "wb", closefd=False) as file:
            file.write(to_bytes(transcript_of(*self._last)))

    @handle.register
    def _check_transcript(self, request: messages.CheckTranscript) -> dict[str, Any]:
        assert self._last
        with os.fdopen(self._channel.take_descriptors()[0], "rb") as file:
            file.seek(0)
            try:
                got = from_bytes(file.read())
            except Exception:
                return messages.Agreement(fault="its outputs cannot be read").model_dump()
        return self._check.compare(got, transcript_of(*self._last), self._seed, thorough=request.thorough).model_dump()

    @handle.register
    def _count(self, _: messages.CountCalls) -> dict[str, Any]:
        usage = {name: each._asdict() for name, each in self._package.usage_by_target(self._model).items()}
        return {"targets": usage, "graph_replays": self._package.graph_replays(self._model)}

    @handle.register
    def _time_targets(self, request: messages.TimeTargets) -> dict[str, float]:
        groups = [group for group in self._groups if group.name in request.names]
        return measure_shares(groups, self._same_run, self._device, seconds_of(self._same_run, self._device)).of

    def _holders(self) -> list[Any]:
        return own_holders(self._model, self._workload, self._own_folders)

    def _prepare(self, seed: int) -> None:
        if self._state:
            self._state.restore()
        seed_generators(self._generators, seed)
        seed_all(seed, self._device)

    def _run(self) -> Any:
        with torch.no_grad():
            return self._workload.run(self._model)

    def _same_run(self) -> Any:
        self._show_life()
        self._prepare(_PROFILE_SEED)
        return self._run()

    def _transcribe(
        self, seed: int, around: Around | None = None, replace: Callable[[int, Returned], Outputs] | None = None
    ) -> Transcript:
        self._show_life()
        self._prepare(seed)
        with self._transcriber.recording(around, replace) as calls:
            start, result = time.perf_counter(), self._run()
        synchronize(self._device)
        self._seconds = time.perf_counter() - start
        if not any(isinstance(part, torch.Tensor) or hasattr(part, "__array__") for part in flatten(result)):
            raise ProblemError("run(model) returns no tensor, so a faster model could not be checked.")
        return transcript_of(calls, result)

    def _difference_between_runs(self) -> str | None:
        """With a run on other inputs between them, which may leave something behind."""
        first = self._transcribe(_PROFILE_SEED)
        self._transcribe(_OTHER_SEED)
        return self._check.unrepeatable(first, _PROFILE_SEED, exactly=self._state is None)

    def _accelerate(self, package: Path, frozen_weights: bool) -> None:
        if self._device.type == "cpu":
            allow_autotuning()
        warnings.filterwarnings("ignore", "Using the reference")  # They are counted.
        sys.path.append(str(package.parent))
        self._package = importlib.import_module(package.name)
        self._package.build()
        self._package.accelerate(self._model, frozen_weights=frozen_weights)

    def _note_opened(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            self._opened.add(os.path.abspath(arguments[0]))  # noqa: PTH100

    def _show_life(self) -> None:
        """The time limit is for one run, and a request may need many."""
        self._channel.send({"alive": True})

    def _ask_for_build(self, request: BuildRequest) -> BuildReply:
        self._channel.send({"build": request.model_dump_json()})
        return BuildReply.model_validate_json(self._channel.receive()["reply"])


def _import(file: Path, copy_folder: Path) -> Any:
    """Under its file's name, so that its classes can be saved. Its text is the copy's, whose encoding is settled."""
    name = file.stem
    if not name.isidentifier() or name in ("problem", "candidate", *sys.modules, *sys.stdlib_module_names):
        name = ALIAS
    module = new_module(name, file)
    exec(compile((copy_folder / file.name).read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return module


def serve(channel: Channel) -> None:
    runner = WorkloadRunner(channel)
    with suppress(ChannelClosed):
        while True:
            request = channel.receive()
            try:
                reply = {"done": runner.handle(messages.ToWorkload.from_wire(request))}
            except BaseException as error:
                reply = {"failure": failure_text(error, runner.folder)}
            channel.send(reply, runner.descriptors)
            while runner.descriptors:
                os.close(runner.descriptors.pop())
