"""Has a runner make a call: lays its inputs out in the arena, and reads the answer from it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ...problems.compare.native import CallEffects
from ...problems.findings import Draw
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Inputs
from ...problems.tensors.gpu_memory import unused_cache_bytes
from ...problems.tensors.seeds import GeneratorState
from ...runtime.tensors.tree import leaves
from ..ipc.arena import GAP, POISON, Arena
from ..ipc.inputs import InputLayout
from ..ipc.messages import AttachArena, CallMode, CallReply, JudgeRequest, RunCall
from ..ipc.outputs import decode_output
from ..runtime.torch_setup import synchronize
from ..times import KernelTime
from .faults import problem_code
from .runners import RunnerHandle

_LARGE = 2**28


@dataclass(frozen=True)
class Call:
    inputs: Inputs
    seed: int


@dataclass(frozen=True)
class Answer:
    """What a runner made of one call. Its tensors may be views of the arena, good until the next call."""

    output: Any
    effects: CallEffects
    seconds: float = 0.0
    generators: GeneratorState | None = None
    draws: list[Draw] = field(default_factory=list)
    overrun: str | None = None
    overwritten: list[str] = field(default_factory=list)
    kernels: list[KernelTime] | None = None


class RunnerCalls:
    def __init__(self, request: JudgeRequest, device: torch.device) -> None:
        self.request = request
        self.device = device
        self._arena: Arena | None = None
        self._attached: set[RunnerHandle] = set()
        self.least_arena_bytes = 0
        """For when it next grows. Each step takes the driver's time."""

    @property
    def arena_bytes(self) -> int:
        return self._arena.size if self._arena else 0

    def call(
        self,
        runner: RunnerHandle,
        call: Call,
        output_bytes: int,
        mode: CallMode,
        *,
        copy_inputs: bool,
        plan: NoisePlan | None = None,
    ) -> Answer:
        """One call, with poison after each input."""
        with problem_code(self.request.staged.folder):
            layout = InputLayout(call.inputs, GAP)
        end = layout.end + room_for(output_bytes)
        arena = self.arena_for(runner, end)
        gaps = [arena.raw(*gap).fill_(POISON) for gap in layout.gaps()]
        for destination, source in layout.copies(arena):
            destination.copy_(source)
        self.release_memory()
        place = {"inputs": layout.encoded, "output_start": layout.end, "output_end": end}
        place["guard_bytes"] = 0 if runner.role == "sanitized" else GAP  # A guard would hide an overrun from the tool.
        before = runner.seconds_left
        reply = runner.parse(
            CallReply, runner.ask(RunCall(seed=call.seed, mode=mode, copy_inputs=copy_inputs, plan=plan, **place))
        )
        overrun = "past the end of an input" if gaps and bool((torch.cat(gaps) != POISON).any()) else None
        if layout.has_stray_write(arena):
            overrun = "outside the elements of a strided input"
        with decoding(runner):
            output, held = decode_output(reply.results, arena)
            effects = CallEffects(dict(leaves(output, "output")), layout.tensors_in(arena), dict(held))
        return Answer(
            output=output,
            effects=effects,
            seconds=before - runner.seconds_left,
            generators=GeneratorState(*reply.generators) if reply.generators else None,
            draws=reply.draws,
            overrun=overrun or reply.overrun,
            overwritten=reply.overwritten,
            kernels=reply.kernels,
        )

    def close(self) -> None:
        if self._arena:
            with suppress(torch.AcceleratorError):
                self._arena.close()
        self._arena = None
        self._attached.clear()

    def arena_for(self, runner: RunnerHandle, size: int) -> Arena:
        if self._arena is None or self._arena.size < size:
            self.close()
            if self.device.type == "cuda" and size > _LARGE:
                torch.cuda.empty_cache()
            self._arena = Arena(max(size if size > _LARGE else 2 * size, self.least_arena_bytes), self.device)
            self._arena.raw(0, GAP).fill_(POISON)
        if runner not in self._attached:
            runner.ask(AttachArena(size=self._arena.size), (self._arena.descriptor,))
            self._attached.add(runner)
        return self._arena

    def release_memory(self) -> None:
        """Frees cached GPU memory, so that the runner can have what the reference needed for a large problem."""
        if self.device.type == "cuda":
            total = self.request.environment.memory_bytes or 0
            if unused_cache_bytes() > total // 8:
                torch.cuda.empty_cache()
            synchronize(self.device)


def room_for(output_bytes: int) -> int:
    """What lies beyond `output_bytes` is for outputs whose size depends on the data."""
    return -(-(output_bytes + min(output_bytes, max(output_bytes // 64, 2**22))) // GAP) * GAP


@contextmanager
def decoding(runner: RunnerHandle) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError):
        raise runner.garbled() from None
