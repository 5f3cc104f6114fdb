"""Calls a model once on inputs in the arena, under whatever is to watch it, and puts its results there."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate

from ...problems.rng.draws import DrawRecorder, NoiseReplay
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Model
from ...problems.tensors.effects import ArgumentWatch, results_of
from ...problems.tensors.seeds import generator_state, seed_all
from ...runtime.tensors.tree import leaves, tensors
from ..ipc.arena import Arena
from ..ipc.inputs import ArrivedInputs
from ..ipc.messages import CallReply, RunCall
from ..ipc.outputs import OutputLayout
from ..runtime.torch_setup import flush_cache, synchronize
from .watchers.earlier import EarlierResults
from .watchers.guards import GuardedMemory
from .watchers.profile import KernelProfile
from .watchers.side_stream import on_side_stream


class ModelCaller:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device = device
        self._folder = folder
        self.earlier = EarlierResults(device)
        self._last_seconds = 0.0

    @torch.no_grad()
    def run(self, model: Model, arena: Arena, request: RunCall) -> CallReply:
        mode, device = request.mode, self._device
        recorder, guards, profile = (
            DrawRecorder(device, str(self._folder)),
            GuardedMemory(device),
            KernelProfile(device),
        )
        watchers: list[Any] = {"observed": [guards, recorder], "profiled": [profile]}.get(mode, [])
        watchers += [torch.cuda.profiler.profile()] if mode == "counted" else []
        watchers += [NoiseReplay(_noise(request.plan, request.seed, device))] if request.plan else []
        arrived = ArrivedInputs(request.inputs, arena, copy=request.copy_inputs, guard=request.guard_bytes)
        arrived.load()
        arguments = ArgumentWatch(arrived.inputs)
        seed_all(request.seed, device)
        if mode == "profiled":
            flush_cache(device)
        synchronize(device)
        with ExitStack() as on_stream:
            if aside := mode in ("late_inputs", "busy_default"):
                on_stream.enter_context(
                    on_side_stream(arrived.blocks, self._last_seconds, late_inputs=mode == "late_inputs")
                )
            with ExitStack() as watching:
                for watcher in watchers:
                    watching.enter_context(watcher)
                start = time.perf_counter()
                output = model(*arrived.inputs.args, **arrived.inputs.kwargs)
                if not aside:
                    synchronize(device)
                if mode == "plain":
                    self._last_seconds = min(time.perf_counter() - start, 0.1)
            held = arguments.held()
            encoded, _ = hand_over((output, held), arena, request.output_start, request.output_end)
        arrived.write_back()
        overwritten, is_checked = [], mode in ("plain", "observed")
        if is_checked:
            overwritten = self.earlier.overwritten(everything=mode == "observed")
            self.earlier.keep(results_of(dict(leaves(output, "output")), held), arrived.blocks)
        synchronize(device)
        return CallReply(
            results=encoded,
            generators=generator_state(device) if is_checked else None,
            draws=recorder.draws,
            overrun=guards.overrun,
            overwritten=overwritten,
            kernels=profile.kernels,
        )


def hand_over(results: Any, arena: Arena, start: int, end: int) -> tuple[Any, int]:
    """Returns their description, and where they end."""
    if any(tensor.is_meta for tensor in tensors(results).values()):
        raise InvalidCandidate("The output is a meta tensor, which holds no values.", "unsupported_output")
    layout = OutputLayout(results, start)
    # An output that does not fit has the wrong shape or type, which the judge sees without its values.
    if layout.end <= end:
        layout.write(arena)
    return layout.encoded, layout.end


def _noise(plan: NoisePlan, seed: int, device: torch.device) -> list[torch.Tensor]:
    """Runs the code of a replay plan under the call's seed."""
    names: dict[str, Any] = {"torch": torch}
    seed_all(seed, device)
    exec(plan.code, names)
    return [names[name] if row is None else names[name][row] for name, row in plan.noise]
