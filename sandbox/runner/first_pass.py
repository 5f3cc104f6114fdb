"""Runs a candidate without the device, only to have its kernels compiled."""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from ...problems.task import Task
from ...runtime.tensors.tree import map_tensors
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest
from ..compile.triton_record import read_target
from ..devices.targets import TargetGpu
from ..languages import LANGUAGES, may_build

_USUAL_ARCH = "9.0"
_META = torch.device("meta")


def find_builds(
    task: Task, source: str, folder: Path, ask: Callable[[BuildRequest], BuildReply], arch: str | None
) -> None:
    """`arch` is None where the candidate is to run on the CPU."""
    asked: list[BuildRequest] = []

    def note_and_ask(request: BuildRequest) -> BuildReply:
        asked.append(request)
        return ask(request)

    intercept.install(note_and_ask, load=False)
    # Candidates ask for the GPU before they build for it.
    capability = tuple(map(int, (arch or _USUAL_ARCH).split(".")))
    torch.cuda.get_device_capability = lambda device=None: capability
    if target := read_target(folder):
        _stand_in_for(target)
    record = None
    if arch and LANGUAGES["triton"].appears_in(source):
        _leave_interpreter()
        from .triton_ahead import compile_only  # A machine without a GPU may lack Triton.

        record = compile_only(arch, target, folder)
    with suppress(intercept.StandInCalled), patch("torch.cuda.is_available", return_value=arch is not None):
        module = task.load_candidate(source, folder)
        if record and (asked or not may_build(source)):
            # Triton goes by types and shapes alone, and weights can take long to draw.
            with _META, _WithoutGpu():
                model = task.build_candidate(module, task.cases[0], _META)
            _call_without_data(task, model)
        elif not asked:
            model = task.build_candidate(module, task.cases[0], torch.device("cpu"))
            if record or not asked:
                _call_without_data(task, model)
        if record:
            record.is_whole = True
            record.write(folder)


def _stand_in_for(gpu: TargetGpu) -> None:
    """Answers what launch code usually asks of a GPU."""
    major, minor = map(int, gpu.arch.split("."))
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        warp_size=32,
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.memory_gib * 2**30,
        shared_memory_per_block_optin=gpu.shared_bytes,
    )
    cuda: Any = torch.cuda
    cuda.get_device_properties = lambda device=None: properties
    cuda.current_device = lambda: 0
    cuda.device = cuda.device_of = lambda device: nullcontext()
    cuda.synchronize = lambda device=None: None


def _leave_interpreter() -> None:
    """Processes for the CPU have Triton's interpreter on, and Triton's own functions choose that as it is imported."""
    if os.environ.pop("TRITON_INTERPRET", None):
        for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
            if not name.startswith("triton._C"):  # An extension cannot be loaded twice.
                del sys.modules[name]


class _WithoutGpu(TorchFunctionMode):
    """What is meant for the GPU goes to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(_META)
        if func is torch.Tensor.to:
            # What has no data cannot move to the CPU either.
            args = [_META if isinstance(x, torch.device) and args[0].is_meta else _off_the_gpu(x) for x in args]
        return func(*args, **{name: _off_the_gpu(value) for name, value in (kwargs or {}).items()})


def _off_the_gpu(argument: Any) -> Any:
    return _META if isinstance(argument, str | torch.device) and str(argument).startswith("cuda") else argument


def _call_without_data(task: Task, model: Callable[..., object]) -> None:
    """Up to a build on first use, most candidates look only at shapes, and at `is_cuda`."""
    with _META, _WithoutGpu():
        inputs = map_tensors(lambda tensor: tensor.to(_META), task.make_inputs(task.cases[0], _META))
    if isinstance(model, torch.nn.Module):
        model = model.to(_META)
    with torch.no_grad(), patch.object(torch.Tensor, "is_cuda", True), _WithoutGpu():
        model(*inputs.args, **inputs.kwargs)
