"""A runner's loop: it does what its judge asks, and sends back plain JSON."""

import ctypes
import gc
import importlib
import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ...problems.compare.oracle import model_state
from ...problems.task import Case, Model
from ...problems.tensors.seeds import seed_all
from ...problems.tensors.tree import byte_count
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest
from ..ipc.arena import Arena
from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import CallMode, CallRequest, RunnerRole, StagedProblem
from ..runtime.heap import release_free_memory
from ..runtime.torch_setup import open_device, open_task
from .calls import ModelCaller, noise_from
from .compilers import stop_compilers
from .failures import describe_failure
from .first_pass import find_builds
from .weights import adopt_weights

_LARGEST_KEPT_MODEL = 2**27
_INCLUDE = Path(__file__).parents[1] / "include"


class Runner:
    """Each `do_*` method is one request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._one_build_at_a_time = threading.Lock()
        self.folder = Path.cwd()
        self._module: ModuleType | None = None
        self._model: Model | None = None
        self._arena: Arena | None = None

    def do_open(self, staged: dict[str, Any], role: RunnerRole) -> None:
        parsed = StagedProblem.model_validate(staged)
        self._role = role
        self._device = open_device(parsed.device)
        self._task = open_task(parsed, self._device)
        self._caller = ModelCaller(self._device, self.folder, parsed.timing_core)

    def do_first_pass(self, staged: dict[str, Any], source: str, arch: str | None) -> None:
        task = open_task(StagedProblem.model_validate(staged), torch.device("cpu"))
        sys.path.append(str(_INCLUDE))
        find_builds(task, source, self.folder, self._ask_for_build, arch)

    def do_load(self, source: str) -> None:
        sys.path.append(str(_INCLUDE))
        intercept.install(self._ask_for_build, load=True)
        self._module = self._task.import_candidate(source, self.folder)

    def do_build(self, case: dict[str, Any], seed: int) -> None:
        self._model = None
        self._case, self._weight_seed = Case(**case), seed
        seed_all(seed, self._device)
        if self._module:
            self._model = self._task.build_candidate(self._module, self._case, self._device)
        else:
            self._model = self._task.build_reference(self._case, self._device)
            if self._role == "compile":
                # Past its limit of shapes, dynamo would silently run eager.
                importlib.import_module("torch._dynamo").config.recompile_limit = 256
                # A bundled kernel remembers its folder, and the cache is restored into another.
                options: dict[str, Any] = {"bundle_triton_into_fx_graph_cache": False}
                self._model = torch.compile(self._model, dynamic=False, options=options)

    def do_attach(self, size: int) -> None:
        self._close_arena()
        self._arena = Arena(size, self._device, *self._channel.take_descriptors())

    def do_rest(self) -> bool:
        """Between attempts, a baseline holds little memory. Returns whether it kept its model."""
        self._close_arena()
        if byte_count(model_state(self._model)) > _LARGEST_KEPT_MODEL:
            self._model = None
        self._caller.rest()
        gc.collect()
        release_free_memory()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return self._model is not None

    def do_begin_turn(self, with_memory: bool) -> None:
        """This and `end_turn` are outside the judge's clock."""
        stop_compilers()
        if with_memory:
            self._caller.loan.take()

    def do_end_turn(self) -> None:
        self._caller.loan.give_back()

    def do_call(
        self, calls: list[dict[str, Any]], mode: CallMode, copy_inputs: bool, plan: dict[str, Any] | None
    ) -> dict[str, Any]:
        assert self._arena and self._model is not None
        requests = [CallRequest(**call) for call in calls]
        noise = noise_from(plan["code"], plan["noise"], requests[0].seed, self._device) if plan else None
        return self._caller.run(self._model, self._arena, requests, mode, copy_inputs, noise).model_dump()

    def do_adopt_weights(self) -> dict[str, Any]:
        seed_all(self._weight_seed, self._device)
        reference: Model = self._task.build_reference(self._case, self._device)
        return {"replaced": adopt_weights(self._model, reference)}

    def _close_arena(self) -> None:
        if self._arena:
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
            reply = {"done": getattr(runner, f"do_{request.pop('do')}")(**request)}
        except BaseException as error:
            reply = {"failure": describe_failure(error, runner.folder).model_dump()}
        if os.getpid() != own_process:
            return
        flush_c_streams(None)
        channel.send(reply)


if __name__ == "__main__":
    serve(Channel.from_descriptor(int(sys.argv[1])))
