"""Runs a candidate without the device, only to learn what it builds."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch

from ...problems.task import Task
from ...problems.tensors.tree import map_tensors
from ..compile import intercept
from ..compile.request import BuildReply, BuildRequest

_USUAL_ARCH = "9.0"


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
    with suppress(intercept.StandInCalled), patch("torch.cuda.is_available", return_value=arch is not None):
        module = task.load_candidate(source, folder)
        if not asked:
            model = task.build_candidate(module, task.cases[0], torch.device("cpu"))
            if not asked:
                _call_without_data(task, model)


def _call_without_data(task: Task, model: Callable[..., object]) -> None:
    """Up to a build on first use, most candidates look only at shapes, and at `is_cuda`."""
    meta = torch.device("meta")
    with meta:
        inputs = map_tensors(lambda tensor: tensor.to(meta), task.make_inputs(task.cases[0], meta))
    if isinstance(model, torch.nn.Module):
        model = model.to(meta)
    with torch.no_grad(), patch.object(torch.Tensor, "is_cuda", True):
        model(*inputs.args, **inputs.kwargs)
