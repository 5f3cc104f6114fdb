"""A workload's process: it does what the host asks, and sends back plain JSON."""

import importlib
import os
import re
import sys
import warnings
from contextlib import nullcontext, suppress
from functools import singledispatchmethod
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from kernelloop.errors import ProblemError

from ...problems.capture.targets import groups_of
from ...problems.formats.modules import new_module
from ...problems.formats.workload import ALIAS
from ...problems.tensors.seeds import seed_all
from ...problems.tensors.tree import tensors
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest
from ..ipc.channel import Channel, ChannelClosed
from ..ipc.tracebacks import own_traceback
from ..isolation import libc
from ..runner.compilers import allow_autotuning
from ..runtime.heap import LargeBlocks
from ..runtime.torch_setup import open_device, synchronize
from .messages import (
    CompareOutputs,
    CountCalls,
    OpenWorkload,
    ProfileWorkload,
    RunWorkload,
    SendOutputs,
    TimeTargets,
    ToWorkload,
)
from .outputs import OutputCheck, Outputs, outputs_of
from .profiling import profile_model
from .shares import measure_shares, seconds_of

_PROFILE_SEED = 1


class WorkloadRunner:
    """`handle` has one method for each kind of request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.folder = self._scratch = Path.cwd()
        self._large_blocks = LargeBlocks()
        self.descriptors: list[int] = []
        """To go with the next reply."""

    @singledispatchmethod
    def handle(self, request: ToWorkload) -> Any:
        raise NotImplementedError(request)

    @handle.register
    def _open(self, request: OpenWorkload) -> None:
        self._device, self.folder = open_device(request.device), request.file.parent
        sys.path[:0] = [str(self.folder), str(request.copy_folder)]
        with suppress(OSError):
            os.chdir(self.folder)
        intercept.install(self._ask_for_build, load=True)
        seed_all(0, self._device)
        self._workload = _import(request.file, request.copy_folder)
        seed_all(0, self._device)
        if not isinstance(model := self._workload.get_model(), torch.nn.Module):
            raise ProblemError(f"get_model() must return an nn.Module, not {type(model).__name__}.")
        self._model = model.to(self._device)
        self._groups, self._check = groups_of(model), OutputCheck(model, self._run)
        if request.package:
            self._accelerate(request.package, request.frozen_weights)
        if request.compile_mode:
            # A bundled kernel remembers its folder, and the cache is restored into another.
            inductor: Any = importlib.import_module("torch._inductor.config")
            inductor.bundle_triton_into_fx_graph_cache = False
            model.compile(mode=request.compile_mode)

    @handle.register
    def _profile(self, request: ProfileWorkload) -> dict[str, Any]:
        if not tensors(self._run(_PROFILE_SEED)):
            raise ProblemError("run(model) returns no tensor, so a faster model could not be checked.")
        with torch.no_grad():
            found = profile_model(self._model, self._same_run, self._device, request.only, self._scratch / "targets")
        return found.model_dump()

    @handle.register
    def _run_once(self, request: RunWorkload) -> None:
        self._seed, self._result, self._outputs = request.seed, None, None
        with self._large_blocks.kept() if self._device.type == "cpu" else nullcontext():
            self._result = self._run(request.seed)
        synchronize(self._device)

    @handle.register
    def _send_outputs(self, _: SendOutputs) -> None:
        self.descriptors = [libc.memory_file("outputs")]
        with os.fdopen(self.descriptors[0], "wb", closefd=False) as file:
            file.write(safetensors.torch.save(self._last_outputs()))

    @handle.register
    def _compare(self, _: CompareOutputs) -> dict[str, Any]:
        with os.fdopen(self._channel.take_descriptors()[0], "rb") as file:
            file.seek(0)
            got = safetensors.torch.load(file.read())
        return self._check.compare(got, self._last_outputs(), self._seed).model_dump()

    @handle.register
    def _count(self, _: CountCalls) -> dict[str, Any]:
        usage = {name: each._asdict() for name, each in self._package.usage_by_target(self._model).items()}
        return {"targets": usage, "graph_replays": self._package.graph_replays(self._model)}

    @handle.register
    def _time_targets(self, request: TimeTargets) -> dict[str, float]:
        groups = [group for group in self._groups if group.name in request.names]
        return measure_shares(groups, self._same_run, self._device, seconds_of(self._same_run, self._device)).of

    def _run(self, seed: int) -> Any:
        seed_all(seed, self._device)
        with torch.no_grad():
            return self._workload.run(self._model)

    def _same_run(self) -> Any:
        return self._run(_PROFILE_SEED)

    def _last_outputs(self) -> Outputs:
        self._outputs = self._outputs or outputs_of(self._result)
        return self._outputs

    def _accelerate(self, package: Path, frozen_weights: bool) -> None:
        if self._device.type == "cpu":
            allow_autotuning()
        warnings.filterwarnings("ignore", "Using the reference")  # They are counted.
        sys.path.append(str(package.parent))
        self._package = importlib.import_module(package.name)
        self._package.build()
        self._package.accelerate(self._model, frozen_weights=frozen_weights)

    def _ask_for_build(self, request: BuildRequest) -> BuildReply:
        self._channel.send({"build": request.model_dump_json()})
        return BuildReply.model_validate_json(self._channel.receive()["reply"])


def _import(file: Path, copy_folder: Path) -> Any:
    """Under its file's name, so that its classes can be saved. Its text is the copy's, whose encoding is settled."""
    name = file.stem
    if not re.fullmatch(r"[^.]+", name) or name in ("problem", "candidate", *sys.modules, *sys.stdlib_module_names):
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
                reply = {"done": runner.handle(ToWorkload.from_wire(request))}
            except BaseException as error:
                reply = {
                    "failure": str(error) if isinstance(error, ProblemError) else own_traceback(error, runner.folder)
                }
            channel.send(reply, runner.descriptors)
            while runner.descriptors:
                os.close(runner.descriptors.pop())
