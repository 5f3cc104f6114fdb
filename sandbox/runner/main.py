"""A runner's loop: it does what its judge asks, and sends back plain JSON."""

import ctypes
import gc
import importlib
import os
import sys
import threading
from contextlib import suppress
from functools import singledispatchmethod
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...problems.task import Case, Model
from ...problems.tensors.contents import byte_count, model_state
from ...problems.tensors.seeds import seed_all
from ...problems.tensors.weights import change_weights
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest
from ..ipc.arena import Arena
from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import (
    AdoptWeights,
    AttachArena,
    AttachSignals,
    BuildModel,
    ChangeWeights,
    EndBurst,
    FindBuilds,
    LoadCandidate,
    Open,
    PrepareBurst,
    ReadCompiled,
    Rest,
    RunBurst,
    RunCall,
    TimeLaunch,
    ToRunner,
)
from ..ipc.signals import Signals, Word
from ..languages import LANGUAGES
from ..runtime.heap import release_free_memory
from ..runtime.torch_setup import build_with, open_device, open_task, release_gpu_cache, synchronize
from .bursts import BurstCaller
from .calls import ModelCaller
from .compilers import allow_autotuning, generated_code, stop_compilers
from .failures import describe_failure
from .first_pass import find_builds
from .loan import MemoryLoan
from .weights import adopt_weights, copy_weights, have_same_names

_LARGEST_KEPT_MODEL = 2**27
_KEPT_CACHE_SHARE = 1 / 256
_INCLUDE = Path(__file__).parents[1] / "include"


class Runner:
    """`handle` has one method for each kind of request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._one_build_at_a_time = threading.Lock()
        self.folder = Path.cwd()
        self._module: ModuleType | None = None
        self._model: Model | None = None
        self._arena: Arena | None = None

    @singledispatchmethod
    def handle(self, request: ToRunner) -> Any:
        raise NotImplementedError(request)

    @handle.register
    def _open(self, request: Open) -> None:
        self._role, self._copies_weights = request.role, request.staged.settings.weights == "copy"
        self._device = open_device(request.staged.device)
        self._task = open_task(request.staged, self._device)
        self._caller, self._loan = ModelCaller(self._device, self.folder), MemoryLoan(self._device)
        self._bursts = BurstCaller(
            self._device, request.staged.timing_core, self._loan, is_baseline=self._role == "eager"
        )

    @handle.register
    def _find_builds(self, request: FindBuilds) -> None:
        task = open_task(request.staged, torch.device("cpu"))
        sys.path.append(str(_INCLUDE))
        find_builds(task, request.source, self.folder, self._ask_for_build, request.arch)

    @handle.register
    def _load(self, request: LoadCandidate) -> None:
        sys.path.append(str(_INCLUDE))
        intercept.install(self._ask_for_build, load=True)
        if self._device.type == "cpu" and "autotune" in request.source:
            allow_autotuning()
        if self._device.type == "cpu" and LANGUAGES["triton"].appears_in(request.source):
            with suppress(ImportError):  # The candidate meets the same error.
                importlib.import_module(".triton_interpreter", __package__).add_bfloat16()
        self._module = self._task.load_candidate(request.source, self.folder)

    @handle.register
    def _build(self, request: BuildModel) -> None:
        self._model = None
        self._caller.earlier.forget(everything=True)
        self._case, self._weight_seed = Case("", init=request.init), request.seed
        seed_all(request.seed, self._device)
        if module := self._module:
            self._model = build_with(
                request.constants, lambda: self._task.build_candidate(module, self._case, self._device)
            )
            if self._copies_weights:
                copy_weights(self._model, build_with(request.constants, self._new_reference))
        else:
            self._model = self._task.build_reference(self._case, self._device)
            if self._role == "compile":
                # Past its limit of shapes, dynamo would silently run eager.
                importlib.import_module("torch._dynamo").config.recompile_limit = 256
                # A bundled kernel remembers its folder, and the cache is restored into another.
                options: dict[str, Any] = {"bundle_triton_into_fx_graph_cache": False}
                self._model = torch.compile(self._model, dynamic=False, options=options)

    @handle.register
    def _attach(self, request: AttachArena) -> None:
        self._close_arena()
        self._arena = Arena(request.size, self._device, *self._channel.take_descriptors())

    @handle.register
    def _rest(self, _: Rest) -> bool:
        self._bursts.rest()
        self._close_arena()
        if byte_count(model_state(self._model)) > _LARGEST_KEPT_MODEL:
            self._model = None
        self._caller.earlier.forget(everything=True)
        gc.collect()
        release_free_memory()
        release_gpu_cache(beyond=_KEPT_CACHE_SHARE)
        return self._model is not None

    @handle.register
    def _attach_signals(self, _: AttachSignals) -> str | None:
        if self._bursts.signals:
            self._bursts.signals.close()
        self._bursts.signals = signals = Signals(*self._channel.take_descriptors())
        try:
            signals.set_from_stream(Word.STARTED)
        except RuntimeError as error:
            return str(error)
        synchronize(self._device)
        return None

    @handle.register
    def _time_launch(self, _: TimeLaunch) -> float:
        return self._bursts.time_launch()

    @handle.register
    def _prepare_burst(self, request: PrepareBurst) -> None:
        assert self._arena
        stop_compilers()
        self._caller.earlier.forget(everything=False)
        self._bursts.prepare(request, self._arena)

    @handle.register
    def _run_burst(self, _: RunBurst) -> dict[str, Any]:
        assert self._model is not None
        return dict(self._bursts.run(self._model, lambda: self._channel.send({"finished": True})))

    @handle.register
    def _end_burst(self, _: EndBurst) -> dict[str, Any]:
        return self._bursts.end().model_dump()

    @handle.register
    def _run_call(self, request: RunCall) -> dict[str, Any]:
        assert self._arena and self._model is not None
        with self._loan.held():
            return self._caller.run(self._model, self._arena, request).model_dump()

    @handle.register
    def _read_compiled(self, _: ReadCompiled) -> list[str]:
        return generated_code()

    @handle.register
    def _adopt_weights(self, _: AdoptWeights) -> dict[str, Any]:
        reference = self._new_reference()
        suggests_copy = not self._copies_weights and have_same_names(self._model, reference)
        return {"replaced": adopt_weights(self._model, reference), "names_match": suggests_copy}

    @handle.register
    def _change_weights(self, request: ChangeWeights) -> dict[str, Any]:
        self._caller.earlier.forget(everything=True)
        return {"digests": {name: was.digest for name, was in change_weights(self._model, request.weights).items()}}

    def _new_reference(self) -> Model:
        seed_all(self._weight_seed, self._device)
        return self._task.build_reference(self._case, self._device)

    def _close_arena(self) -> None:
        if self._arena:
            self._bursts.leave_arena()
            self._arena.close()
            self._arena = None

    def _ask_for_build(self, request: BuildRequest) -> BuildReply:
        with self._one_build_at_a_time:
            self._channel.send({"build": request.model_dump_json()})
            return BuildReply.model_validate_json(self._channel.receive()["reply"])


def serve(channel: Channel) -> None:
    runner = Runner(channel)
    own_process, flush_c_streams = os.getpid(), ctypes.CDLL(None).fflush
    while True:
        try:
            request = channel.receive()
        except ChannelClosed:
            return
        try:
            reply = {"done": runner.handle(ToRunner.from_wire(request))}
        except BaseException as error:
            reply = {"failure": describe_failure(error, runner.folder).model_dump()}
        if os.getpid() != own_process:
            return
        flush_c_streams(None)
        channel.send(reply)


if __name__ == "__main__":
    serve(Channel.from_descriptor(int(sys.argv[1])))
