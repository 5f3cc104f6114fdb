"""Runs a candidate without the device, only to have its kernels compiled."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from ...problems.task import Task
from ...runtime.tensors.tree import map_tensors
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest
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
    has_triton = arch is not None and LANGUAGES["triton"].appears_in(source)
    if arch and has_triton:
        from .triton_ahead import compile_only  # A machine without a GPU may lack Triton.

        compile_only(arch)
    with suppress(intercept.StandInCalled), patch("torch.cuda.is_available", return_value=arch is not None):
        module = task.load_candidate(source, folder)
        if has_triton and not may_build(source):
            # Triton goes by types and shapes alone, and weights can take long to draw.
            with _META, _WithoutGpu():
                model = task.build_candidate(module, task.cases[0], _META)
            _call_without_data(task, model)
        elif not asked:
            model = task.build_candidate(module, task.cases[0], torch.device("cpu"))
            if not asked:
                _call_without_data(task, model)


class _WithoutGpu(TorchFunctionMode):
    """What is meant for the GPU goes to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0].to(_META)
        args = [*map(_off_the_gpu, args)] if func is torch.Tensor.to else args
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
