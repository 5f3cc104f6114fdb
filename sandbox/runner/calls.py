"""Calls a model on inputs in the arena, times each call, and puts its output there."""

import gc
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate

from ...problems.rng.draws import DrawRecorder, NoiseReplay
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Model
from ...problems.tensors.effects import ArgumentWatch, results_of
from ...problems.tensors.seeds import generator_state, seed_all
from ...problems.tensors.tree import leaves, tensors
from ..ipc.arena import Arena
from ..ipc.inputs import ArrivedInputs
from ..ipc.messages import CallMode, CallReply, CallRequest, CallResult, RunCalls
from ..ipc.outputs import OutputLayout
from .earlier import EarlierResults
from .guards import GuardedMemory
from .loan import MemoryLoan
from .profile import KernelProfile
from .side_stream import on_side_stream


class ModelCaller:
    def __init__(self, device: torch.device, folder: Path, timing_core: int | None) -> None:
        self._device = device
        self._folder = folder
        self._timing_core = timing_core
        # Bound before the candidate loads. That stops accidents; the judge's own clock stops the rest.
        self._clock = time.perf_counter_ns
        self._join_all_streams = torch._C._cuda_synchronize if device.type == "cuda" else _nothing
        self.loan = MemoryLoan(device)
        self.earlier = EarlierResults(device)
        self._overwritten: list[str] = []
        self._last_seconds = 0.0
        self.rest()

    def rest(self) -> None:
        self._cache_filler: torch.Tensor | None = None
        self._stand_in_output: Any = None
        self.earlier.forget(everything=True)

    def run(self, model: Model, arena: Arena, batch: RunCalls) -> CallReply:
        mode = batch.mode
        recorder, guards = DrawRecorder(self._device, str(self._folder)), GuardedMemory(self._device)
        profile = KernelProfile(self._device)
        watchers = {"observed": [guards, recorder], "profiled": [profile]}.get(mode, [])
        watchers += [torch.cuda.profiler.profile()] if mode == "counted" else []
        watchers += [NoiseReplay(_noise(batch.plan, batch.calls[0].seed, self._device))] if batch.plan else []
        timed, self._overwritten = mode in ("timed", "empty"), []
        with torch.no_grad(), nullcontext() if timed else self.loan.held(), self._steady(timed):
            waited = _time_without_a_core()
            results = [self._call(model, arena, request, mode, batch.copy_inputs, watchers) for request in batch.calls]
            waited = max(_time_without_a_core() - waited, 0)
        self._join_all_streams()
        return CallReply(
            results=results,
            waited_nanoseconds=waited,
            draws=recorder.draws,
            overrun=guards.overrun,
            overwritten=self._overwritten,
            kernels=profile.kernels,
        )

    def _call(
        self, model: Model, arena: Arena, request: CallRequest, mode: CallMode, copy_inputs: bool, watchers: list[Any]
    ) -> CallResult:
        arrived = ArrivedInputs(request.inputs, arena, copy=copy_inputs)
        inputs, arguments = arrived.inputs, ArgumentWatch(arrived.inputs)
        seed_all(request.seed, self._device)
        if mode == "empty":
            model = self._stand_in(request.output_bytes)
        if mode in ("timed", "empty", "profiled"):
            self._flush_cache()
        clock, join = self._clock, self._join_all_streams
        join()
        with ExitStack() as on_stream:
            if mode == "side_stream":
                on_stream.enter_context(on_side_stream(arrived.blocks, self._last_seconds))
                join = _nothing
            with ExitStack() as watching:
                for watcher in watchers:
                    watching.enter_context(watcher)
                start = clock()
                output = model(*inputs.args, **inputs.kwargs)
                returned = clock()
                join()
                end = clock()
            held = arguments.held()
            encoded = self._hand_over((output, held), arena, request)
        arrived.write_back()
        self._last_seconds = (end - start) / 1e9
        if mode in ("plain", "observed"):
            self._overwritten = self.earlier.overwritten(everything=mode == "observed")
            self.earlier.keep(results_of(dict(leaves(output, "output")), held), arrived.blocks)
        else:
            self.earlier.forget(everything=False)
        return CallResult(
            nanoseconds=max(end - start, 1),
            host_nanoseconds=returned - start,
            output=encoded,
            generators=generator_state(self._device) if mode in ("plain", "observed") else None,
        )

    def _hand_over(self, results: Any, arena: Arena, request: CallRequest) -> Any:
        if any(tensor.is_meta for tensor in tensors(results).values()):
            raise InvalidCandidate("The output is a meta tensor, which holds no values.", "unsupported_output")
        layout = OutputLayout(results, request.output_start)
        # An output that does not fit has the wrong shape or type, which the judge sees without its values.
        if layout.end <= request.output_end:
            layout.write(arena)
        return layout.encoded

    def _stand_in(self, size: int) -> Model:
        """Does no work, and returns as many bytes as the model does."""
        if self._stand_in_output is None or self._stand_in_output.numel() != size:
            self._stand_in_output = torch.zeros(size, dtype=torch.uint8, device=self._device)
        return lambda *args, **kwargs: self._stand_in_output

    def _flush_cache(self) -> None:
        if self._device.type != "cuda":
            return
        if self._cache_filler is None:
            size = 2 * torch.cuda.get_device_properties(0).L2_cache_size
            self._cache_filler = torch.zeros(size // 4, device=self._device)
        # Reading leaves the cache cold and clean. Writing would charge the next kernel for the write-back.
        self._cache_filler.amax()

    @contextmanager
    def _steady(self, timed: bool) -> Iterator[None]:
        """No collector pauses, and on a GPU the same core for every runner: cores differ in launch cost."""
        if not timed:
            yield
            return
        cores = os.sched_getaffinity(0)
        if self._timing_core is not None:
            os.sched_setaffinity(0, {self._timing_core})
        elif self._device.type == "cpu" and len(cores) > 1:
            _spread_threads(cores)
        gc.disable()
        try:
            yield
        finally:
            gc.enable()
            os.sched_setaffinity(0, cores)


def _nothing() -> None: ...


def _time_without_a_core() -> int:
    total = 0
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total


def _spread_threads(cores: set[int]) -> None:
    """Woken together, OpenMP's threads can land on one core, and spin for milliseconds waiting for each other."""
    first = {min(cores)}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores - first)
    os.sched_setaffinity(0, first)
    os.sched_setaffinity(0, cores)


def _noise(plan: NoisePlan, seed: int, device: torch.device) -> list[torch.Tensor]:
    """Runs the code of a replay plan under the call's seed."""
    names: dict[str, Any] = {"torch": torch}
    seed_all(seed, device)
    exec(plan.code, names)
    return [names[name] if row is None else names[name][row] for name, row in plan.noise]
