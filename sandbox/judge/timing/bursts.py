"""Has a runner make a burst of calls, and times it twice by the judge's clock.

The inner time runs between two marks that the runner sets, around the calls alone. The outer time runs from before the
runner can see the inputs until it can no longer change the results, so no runner can shorten it.
"""

import ctypes
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ....problems.compare.native import CallEffects
from ....problems.task import Inputs
from ....problems.tensors.effects import ArgumentWatch
from ....runtime.tensors.tree import clone_tensors, leaves, map_tensors
from ...ipc.arena import GAP, Arena, Region
from ...ipc.many_inputs import BurstLayout, joined, stacked
from ...ipc.messages import AttachSignals, BurstEnd, BurstReply, EndBurst, PrepareBurst, RunBurst, Seeding
from ...ipc.outputs import decode_output
from ...ipc.signals import Signals, Word
from ...runtime.quiet import QuietWatch
from ...runtime.torch_setup import flush_cache, synchronize
from ..calls import Answer, Call, decoding, room_for
from ..pair import ModelPair
from ..runners import RunnerHandle

_LEAST_STALL_SECONDS = 0.03
_ALWAYS_MADE_AHEAD, _SPARE_SHARE = 2**31, 1 / 5
_SPINS_BETWEEN_POLLS = 500
_SMALL_BLOCK = 2**20


@dataclass(frozen=True)
class Burst:
    """Calls that are ready to be written to the arena."""

    inputs: Sequence[Inputs]
    seeds: list[int]

    @classmethod
    def of(cls, calls: list[Call]) -> "Burst":
        return cls(stacked([call.inputs for call in calls]), [call.seed for call in calls])

    @classmethod
    def joining(cls, parts: list["Burst"]) -> "Burst":
        return cls(joined([part.inputs for part in parts]), [seed for part in parts for seed in part.seeds])

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, part: slice) -> "Burst":
        return Burst(self.inputs[part], self.seeds[part])

    def call(self, index: int) -> Call:
        return Call(self.inputs[index], self.seeds[index])

    @cached_property
    def layout(self) -> BurstLayout:
        return BurstLayout(self.inputs, GAP)


@dataclass(frozen=True)
class BurstPlan:
    gated: bool = False
    empty: bool = False
    rehearsal: bool = False
    """It may share the GPU. Any other waits until that is quiet."""
    copy_outputs: bool = False
    samples: Collection[int] = ()
    call_seconds: float = 0.0
    """About how long one call takes."""


@dataclass
class BurstTimes:
    """In seconds, for the whole burst."""

    inner: float = 0.0
    outer: float = 0.0
    queueing: float = 0.0
    """Behind a gate: how long the host took to launch it all."""
    waited: float = 0.0
    unstalled: float = 0.0
    """On the CPU, by the runner's word: the time of its calls, less their wait for cores."""
    was_shared: bool = False
    """Another process was running kernels."""
    claimed_call_seconds: float = 0.0
    stalled_after: int | None = None
    """Behind a gate: the calls that were queued when the runner came to a halt."""
    sampled: dict[int, Answer] = field(default_factory=dict)


class BurstClock:
    def __init__(self, pair: ModelPair, seeding: Seeding, quiet: QuietWatch) -> None:
        self._pair, self._device, self._calls = pair, pair.context.device, pair.context.calls
        self._seeding: Seeding = seeding
        self._quiet = quiet
        self._signals: dict[RunnerHandle, Signals] = {}
        """A page for each, or a candidate's kernel could wait for a baseline's burst to start."""
        self.gate_refusal: str | None = None

    def close(self) -> None:
        for signals in self._signals.values():
            signals.close()

    def run(self, runner: RunnerHandle, burst: Burst, plan: BurstPlan) -> BurstTimes:
        arena, times = self._prepare(runner, burst, plan), BurstTimes()
        copies, ended = burst.layout.copies(arena), None
        if plan.rehearsal and self._signals:
            results, reply = arena, self._unhurried(runner, copies, times)
        elif signals := self._signals.get(runner):
            first = GAP if self._pair.memory.written else burst.layout.end
            taken = (first, self._end_of(burst)) if plan.samples else (first, first)
            buffer = _buffer_for(taken[1] - first, self._device)
            times.was_shared = not self._quiet.wait()
            start = self._on_gpu(signals, runner, copies, len(burst), plan, times)
            try:
                results, reply = arena.snapshot(*taken, buffer), None
            except torch.OutOfMemoryError:
                reply, ended = runner.receive(), runner.ask(EndBurst())
                results = arena.snapshot(*taken)
            synchronize(self._device)
            times.outer = time.perf_counter() - start
            reply = reply or runner.receive()
        else:
            results, reply = arena, self._on_cpu(runner, copies, times)
        with decoding(runner):
            reply = runner.parse(BurstReply, reply)
            times.claimed_call_seconds = reply.call_seconds
            samples = {*plan.samples, *([reply.quickest] if plan.samples and reply.quickest is not None else [])}
            times.sampled = {
                index: self._take(reply, arena, results, burst, index) for index in samples if not plan.empty
            }
        del results
        times.inner = times.inner or times.outer
        times.waited = runner.parse(BurstEnd, ended or runner.ask(EndBurst())).waited_nanoseconds / 1e9
        times.unstalled = max(len(burst) * times.claimed_call_seconds - times.waited, 0)
        runner.freeze()
        return times

    def _end_of(self, burst: Burst) -> int:
        return burst.layout.end + room_for(len(burst) * self._pair.memory.output_bytes)

    def _prepare(self, runner: RunnerHandle, burst: Burst, plan: BurstPlan) -> Arena:
        layout, memory = burst.layout, self._pair.memory
        end = self._end_of(burst)
        arena = self._calls.arena_for(runner, end)
        if self._device.type == "cuda" and runner not in self._signals:
            self._signals[runner] = Signals()
            refusal = runner.ask(AttachSignals(), (self._signals[runner].descriptor,))
            self.gate_refusal = self.gate_refusal or (str(refusal)[:200] if refusal else None)
        self._calls.release_memory()
        request = PrepareBurst(
            inputs=layout.encoded,
            pitch=layout.pitch if layout.is_uniform else None,
            seeds=burst.seeds,
            seeding="torch" if self._seeding == "none" and memory.draws else self._seeding,
            output_start=layout.end,
            output_end=end,
            copy_inputs=self._pair.stateful,
            copy_outputs=plan.copy_outputs,
            rehearsal=plan.rehearsal,
            gated=plan.gated,
            empty=plan.empty,
        )
        runner.ask(request)
        return arena

    def _unhurried(self, runner: RunnerHandle, copies: list[Any], times: BurstTimes) -> Any:
        """Runs a burst whose time does not count, so that it gives way to other attempts' timing. Returns the reply."""
        _write(copies)
        synchronize(self._device)
        before = runner.seconds_left
        reply = runner.ask(RunBurst())
        times.outer = before - runner.seconds_left
        return reply

    def _on_cpu(self, runner: RunnerHandle, copies: list[Any], times: BurstTimes) -> Any:
        """Times a burst on the CPU. The runner is frozen whenever the clock is not running. Returns its reply."""

        def finished() -> None:
            times.inner = times.inner or time.perf_counter() - start

        with _idle_threads():
            runner.freeze()
            _write(copies)
            start = time.perf_counter()
            runner.send(RunBurst())
            reply = runner.receive(finished)
            runner.freeze()
            times.outer = time.perf_counter() - start
        return reply

    def _on_gpu(
        self, signals: Signals, runner: RunnerHandle, copies: list[Any], count: int, plan: BurstPlan, times: BurstTimes
    ) -> float:
        """Times a burst on a GPU.

        Kernels cannot be frozen, so the outer time starts before the inputs are written. Returns that moment.
        """
        signals.clear()
        try:
            if plan.gated:
                runner.send(RunBurst())
                self._await_queue(signals, runner, count, plan, times)
            # A GPU that has been idle is slow to answer, which must not count against the runner.
            flush_cache(self._device)
            synchronize(self._device)
            start = time.perf_counter()
            _write(copies)
            flush_cache(self._device)
            synchronize(self._device)
        finally:
            signals.words[Word.GATE] = 1
        if not plan.gated:
            runner.send(RunBurst())
        # A runner that replies without waiting for the GPU still has marks to come.
        grace = _LEAST_STALL_SECONDS + 3 * count * plan.call_seconds
        started = _await(signals, Word.STARTED, runner, grace)
        times.inner = _await(signals, Word.FINISHED, runner, grace) - started
        _await(signals, Word.HANDED_OVER, runner, grace)
        return start

    def _await_queue(
        self, signals: Signals, runner: RunnerHandle, count: int, plan: BurstPlan, times: BurstTimes
    ) -> None:
        """Waits until the runner has queued its calls, or has stalled.

        It stalls if it waits for the GPU, or once about a thousand launches are queued.
        """
        patience, queued = max(_LEAST_STALL_SECONDS, 5 * plan.call_seconds), 0
        start = progressed = time.perf_counter()
        while queued <= count and not runner.has_replied():
            now = time.perf_counter()
            if signals.words[Word.QUEUED] > queued:
                queued, progressed = signals.words[Word.QUEUED], now
                times.queueing = now - start if queued <= count else times.queueing or now - start
            elif now - progressed > patience:
                times.stalled_after = queued
                break
        runner.seconds_left -= time.perf_counter() - start

    def _take(self, reply: BurstReply, arena: Arena, results: Region, burst: Burst, index: int) -> Answer:
        if reply.stacked is None:
            output, held = decode_output(reply.results[index], results)
        else:
            output, held = map_tensors(lambda column: column[index], decode_output(reply.stacked, results)), None
        output, held = map_tensors(torch.clone, (output, held))
        layout, written = burst.layout.of_call(index), self._pair.memory.written
        given = layout.tensors_in(arena)
        if written:
            given |= clone_tensors({path: x for path, x in layout.tensors_in(results).items() if path in written})
        held = ArgumentWatch(burst.inputs[index]).held() if held is None else dict(held)
        return Answer(output, CallEffects(dict(leaves(output, "output")), given, held))


def _buffer_for(size: int, device: torch.device) -> torch.Tensor | None:
    """Allocates the results' buffer ahead, so that this does not count against the runner.

    None if the runner may need that memory for the burst.
    """
    is_spare = size <= _ALWAYS_MADE_AHEAD or size <= _SPARE_SHARE * torch.cuda.mem_get_info(device)[0]
    return torch.empty(size, dtype=torch.uint8, device=device) if is_spare else None


def _write(copies: list[Any]) -> None:
    """Copies the inputs into the arena. Small blocks go in one launch, which large ones would make slow."""
    if small := [pair for pair in copies if pair[1].nbytes <= _SMALL_BLOCK]:
        torch._foreach_copy_([pair[0] for pair in small], [pair[1] for pair in small])
    for destination, source in copies:
        if source.nbytes > _SMALL_BLOCK:
            destination.copy_(source)


def _await(signals: Signals, word: Word, runner: RunnerHandle, grace: float) -> float:
    """Returns when it was set, or the runner ran out of time, or `grace` seconds after the runner replied."""
    words, place, clock = signals.words, int(word), time.perf_counter
    start = clock()
    deadline = start + runner.seconds_left
    try:
        while clock() < deadline:
            for _ in range(_SPINS_BETWEEN_POLLS):
                if words[place]:
                    return clock()
            deadline = min(deadline, clock() + grace) if runner.has_replied() else deadline
        return clock()
    finally:
        runner.seconds_left -= clock() - start


@contextmanager
def _idle_threads() -> Iterator[None]:
    """Pauses the judge's OpenMP threads.

    They spin for milliseconds after their work, on the cores that a CPU runner is timed on.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libgomp.so.1").omp_pause_resource_all(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
