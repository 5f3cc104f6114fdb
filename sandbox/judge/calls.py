"""Has a runner make calls: lays their inputs out in the arena, and reads the answers from it."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...problems.compare.native import CallEffects
from ...problems.findings import Draw
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Inputs
from ...problems.tensors.gpu_memory import unused_cache_bytes
from ...problems.tensors.seeds import GeneratorState
from ...problems.tensors.tree import clone_tensors, leaves, map_tensors
from ..ipc.arena import GAP, POISON, Arena
from ..ipc.inputs import InputLayout
from ..ipc.messages import AttachArena, BeginTurn, CallMode, CallReply, CallRequest, EndTurn, JudgeRequest, RunCalls
from ..ipc.outputs import decode_output
from ..runtime.torch_setup import synchronize
from ..verdict import KernelTime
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
    seconds: float
    generators: GeneratorState | None = None
    draws: list[Draw] = field(default_factory=list)
    overrun: str | None = None
    overwritten: list[str] = field(default_factory=list)
    kernels: list[KernelTime] | None = None


@dataclass(frozen=True)
class TimedBatch:
    reply: CallReply
    wall_seconds: float
    """By the judge's clock, from before the inputs appeared until the outputs were taken."""
    sampled: dict[int, Answer]


class RunnerCalls:
    def __init__(self, request: JudgeRequest, device: torch.device) -> None:
        self.request = request
        self.device = device
        self._arena: Arena | None = None
        self._attached: set[RunnerHandle] = set()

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
        layouts, requests, arena = self._lay_out(runner, [call], output_bytes)
        gaps = [arena.raw(*gap).fill_(POISON) for gap in layouts[0].gaps()]
        for destination, source in layouts[0].copies(arena):
            destination.copy_(source)
        self._release_memory()
        reply = self._ask(runner, requests, mode, copy_inputs, plan)
        overrun = "past the end of an input" if any(bool((gap != POISON).any()) for gap in gaps) else None
        if layouts[0].has_stray_write(arena):
            overrun = "outside the elements of a strided input"
        with self._decoding(runner):
            answer = self._answer(arena, layouts[0], reply, 0)
        return replace(answer, overrun=overrun or reply.overrun)

    def timed_batch(
        self,
        runner: RunnerHandle,
        calls: list[Call],
        output_bytes: int,
        mode: CallMode,
        *,
        copy_inputs: bool,
        samples: Collection[int],
        written: Collection[str],
    ) -> TimedBatch:
        """Takes the outputs of the `samples`, and of any that was suspiciously quick, before the clock stops."""
        layouts, requests, arena = self._lay_out(runner, calls, output_bytes)
        copies = [pair for layout in layouts for pair in layout.copies(arena)]
        self._release_memory()
        # An empty batch needs no memory, and must not make the next real one forget its own need.
        runner.ask(BeginTurn(with_memory=mode != "empty"))
        start = time.perf_counter()
        for destination, source in copies:
            destination.copy_(source)
        reply = self._ask(runner, requests, mode, copy_inputs, None)

        def take(index: int) -> Answer:
            answer = self._answer(arena, layouts[index], reply, index)
            with suppress(torch.OutOfMemoryError):
                return _taken(answer, written)
            runner.ask(EndTurn())
            return _taken(answer, written)

        with self._decoding(runner):
            sampled = {sample: take(sample) for sample in samples}
            synchronize(self.device)
            wall = time.perf_counter() - start
            times = [result.nanoseconds for result in reply.results]
            if min(times) < 0.5 * sum(times) / len(times) and (quickest := times.index(min(times))) not in sampled:
                sampled[quickest] = take(quickest)
        runner.ask(EndTurn())
        runner.freeze()
        return TimedBatch(reply, wall, sampled)

    def close(self) -> None:
        if self._arena:
            with suppress(torch.AcceleratorError):
                self._arena.close()
        self._arena = None
        self._attached.clear()

    def _lay_out(
        self, runner: RunnerHandle, calls: list[Call], output_bytes: int
    ) -> tuple[list[InputLayout], list[CallRequest], Arena]:
        # The room beyond `output_bytes` is for outputs whose size depends on the data.
        room = -(-(output_bytes + min(output_bytes, max(output_bytes // 64, 2**22))) // GAP) * GAP
        layouts, requests, end = [], [], GAP
        for call in calls:
            with problem_code(self.request.staged.folder):
                layouts.append(layout := InputLayout(call.inputs, end))
            end = layout.end + room
            place = {"output_start": layout.end, "output_end": end, "output_bytes": output_bytes}
            requests.append(CallRequest(seed=call.seed, inputs=layout.encoded, **place))
        return layouts, requests, self._arena_for(runner, end)

    def _arena_for(self, runner: RunnerHandle, size: int) -> Arena:
        if self._arena is None or self._arena.size < size:
            self.close()
            if self.device.type == "cuda" and size > _LARGE:
                torch.cuda.empty_cache()
            self._arena = Arena(size if size > _LARGE else 2 * size, self.device)
            self._arena.raw(0, GAP).fill_(POISON)
        if runner not in self._attached:
            runner.ask(AttachArena(size=self._arena.size), (self._arena.descriptor,))
            self._attached.add(runner)
        return self._arena

    def _release_memory(self) -> None:
        """What the reference needed for a large problem, the runner now needs."""
        if self.device.type == "cuda":
            total = self.request.environment.memory_bytes or 0
            if unused_cache_bytes() > total // 8:
                torch.cuda.empty_cache()
            torch.cuda.synchronize()

    def _ask(
        self,
        runner: RunnerHandle,
        requests: list[CallRequest],
        mode: CallMode,
        copy_inputs: bool,
        plan: NoisePlan | None,
    ) -> CallReply:
        synchronize(self.device)
        reply = runner.parse(
            CallReply, runner.ask(RunCalls(calls=requests, mode=mode, copy_inputs=copy_inputs, plan=plan))
        )
        if len(reply.results) != len(requests):
            raise runner.garbled()
        return reply

    def _answer(self, arena: Arena, layout: InputLayout, reply: CallReply, index: int) -> Answer:
        result = reply.results[index]
        output, held = decode_output(result.output, arena)
        return Answer(
            output=output,
            effects=CallEffects(dict(leaves(output, "output")), layout.tensors_in(arena), dict(held)),
            seconds=result.nanoseconds / 1e9,
            generators=GeneratorState(*result.generators) if result.generators else None,
            draws=reply.draws,
            overwritten=reply.overwritten,
            kernels=reply.kernels,
        )

    @contextmanager
    def _decoding(self, runner: RunnerHandle) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (ValueError, TypeError, LookupError, RuntimeError, OverflowError):
            raise runner.garbled() from None


def _taken(answer: Answer, written: Collection[str]) -> Answer:
    """Out of the runner's reach."""
    given = answer.effects.given
    given = given | clone_tensors({path: left for path, left in given.items() if path in written})
    output, held = map_tensors(torch.clone, (answer.output, answer.effects.held))
    return Answer(output, CallEffects(dict(leaves(output, "output")), given, held), answer.seconds)
