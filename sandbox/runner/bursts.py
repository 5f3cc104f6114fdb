"""Calls a model many times in a row, with nothing else between the calls, while the judge holds the clock."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from ...problems.task import Model
from ...problems.tensors.effects import ArgumentWatch
from ...problems.tensors.seeds import seed_all, seed_torch
from ...runtime.tensors.tree import map_tensors
from ..ipc.arena import Arena
from ..ipc.inputs import ArrivedInputs
from ..ipc.messages import BurstEnd, BurstReply, PrepareBurst
from ..ipc.outputs import write_stacked
from ..ipc.signals import Signals, Word
from ..runtime.heap import LargeBlocks
from .calls import hand_over
from .loan import MemoryLoan

_LAUNCHES_TIMED = 50


class BurstCaller:
    def __init__(self, device: torch.device, timing_core: int | None, loan: MemoryLoan, *, is_baseline: bool) -> None:
        self._device, self._timing_core, self._loan, self._is_baseline = device, timing_core, loan, is_baseline
        self._join = torch._C._cuda_synchronize if device.type == "cuda" else lambda: None
        self.signals: Signals | None = None
        self._tick = torch.zeros(1, device=device)
        self.rest()

    def rest(self) -> None:
        self._last_results: Any = None
        self._large_blocks = LargeBlocks()
        self.leave_arena()

    def leave_arena(self) -> None:
        """Drops every view of the arena before it is closed.

        Results are copied, since one may be a view of an input.
        """
        self._last_results = map_tensors(torch.clone, self._last_results)
        self._reusable: tuple[Any, list[ArrivedInputs]] = (None, [])
        self._arrived: list[ArrivedInputs] = []
        self._results: list[Any] = []

    def prepare(self, request: PrepareBurst, arena: Arena) -> None:
        self._request, self._arena = request, arena
        self._arrived = self._inputs_for(request, arena)
        self._arguments = [] if request.pitch is not None else [ArgumentWatch(each.inputs) for each in self._arrived]
        self._stand_ins = []
        if request.empty:
            others = [map_tensors(torch.clone, self._last_results) for _ in request.seeds[1:]]
            self._stand_ins = [self._last_results, *others]
        else:
            self._last_results = None
            self._loan.take()
        self._join()
        self._steadiness = ExitStack()
        if not (request.rehearsal and self.signals):  # Several may rehearse at once, and there is one timing core.
            self._steadiness.enter_context(self._steady())
        if self._device.type == "cpu":
            self._steadiness.enter_context(self._large_blocks.kept())
        self._waited, self._idle_seconds = _time_without_a_core(self._device), 0.0

    @torch.no_grad()
    def run(self, model: Model, say_finished: Callable[[], None]) -> BurstReply:
        request, signals = self._request, self.signals
        gated = signals if request.gated else None
        if gated:
            gated.hold_stream()
        self._mark(Word.STARTED)
        events = [_recorded_event()] if request.rehearsal and signals else []
        start, worked = time.perf_counter(), 0.0 if signals else time.thread_time()
        outputs, times = self._call_all(model, gated, events)
        seconds = time.perf_counter() - start
        self._idle_seconds = 0.0 if signals else max(seconds - (time.thread_time() - worked), 0)
        if events:
            events[-1].synchronize()
            self._join()
        self._mark(Word.FINISHED)
        if signals is None:
            say_finished()
        reply = self._hand_over(outputs)
        self._mark(Word.HANDED_OVER)
        if gated:
            gated.words[Word.QUEUED] = len(outputs) + 1
        self._join()
        quickest = min(range(len(times)), key=times.__getitem__)
        reply.quickest = quickest if times[quickest] < 0.5 * sum(times) / len(times) else None
        on_device = [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]
        reply.call_seconds = max(sorted(each)[len(each) // 4] for each in (times, on_device) if each)
        if not (signals or request.rehearsal):
            reply.call_seconds = seconds / len(times)
        return reply

    def end(self) -> BurstEnd:
        waited = max(_time_without_a_core(self._device) - self._waited, 0)
        if self._device.type == "cpu":
            # Threads wait side by side, and outside the calls. That cost the calls only what this one did not work.
            waited = min(waited, int(self._idle_seconds * 1e9))
        self._last_results = self._results[0] if self._is_baseline else None
        self._results, self._stand_ins, self._arguments = [], [], []
        self._steadiness.close()
        self._loan.give_back()
        return BurstEnd(waited_nanoseconds=waited)

    def time_launch(self) -> float:
        with self._steady():
            times = []
            for _ in range(_LAUNCHES_TIMED):
                start = time.perf_counter()
                self._tick.zero_()
                self._join()
                times.append(time.perf_counter() - start)
        return min(times)

    def _inputs_for(self, request: PrepareBurst, arena: Arena) -> list[ArrivedInputs]:
        arrive = partial(ArrivedInputs, arena=arena, copy=request.copy_inputs)
        if request.pitch is None:
            return [arrive(encoded) for encoded in request.inputs]
        if request.copy_inputs or self._reusable[0] != request.inputs:
            self._reusable = (request.inputs, [])
        arrived, count = self._reusable[1], len(request.seeds)
        arrived += [arrive(request.inputs[0], shift=index * request.pitch) for index in range(len(arrived), count)]
        # The same tensors as in the last burst, but a model must be able to tell that they hold other values.
        torch._C._increment_version([x for each in arrived[:count] for x in each.inputs.args if torch.is_tensor(x)])
        return arrived[:count]

    def _mark(self, word: Word) -> None:
        if (signals := self.signals) is None:
            return
        if word == Word.STARTED:
            # Once this has run, the GPU has changed over from the judge's process.
            self._tick.zero_()
        if self._request.gated:
            signals.set_from_stream(word)
            return
        if word != Word.FINISHED:
            self._join()
        signals.words[word] = 1

    def _call_all(self, model: Model, gated: Signals | None, events: list[Any]) -> tuple[list[Any], list[float]]:
        request, clock, join, device = self._request, time.perf_counter, self._join, self._device
        seed = {"none": None, "torch": seed_torch, "all": seed_all}[request.seeding]
        waits, outputs, times = not (gated or events or request.empty), [], []
        for index, arrived in enumerate(self._arrived):
            arrived.load()
            if seed:
                seed(request.seeds[index], device)
            args, kwargs = arrived.inputs
            start = clock()
            output = self._stand_ins[index][0] if request.empty else model(*args, **kwargs)
            outputs.append(map_tensors(torch.clone, output) if request.copy_outputs and not request.empty else output)
            if waits:
                join()
            elif gated:
                gated.words[Word.QUEUED] = index + 1
            times.append(clock() - start)
            if events:
                events.append(_recorded_event())
        return outputs, times

    def _hand_over(self, outputs: list[Any]) -> BurstReply:
        request, arena = self._request, self._arena
        for arrived in self._arrived:
            arrived.write_back()
        held = [each.held() for each in self._arguments] or [None] * len(outputs)
        self._results = self._stand_ins or list(zip(outputs, held, strict=True))
        are_many_alike = request.pitch is not None and len(outputs) > 1
        if are_many_alike and (stacked := write_stacked(outputs, arena, request.output_start, request.output_end)):
            return BurstReply(stacked=stacked)
        encoded, start = [], request.output_start
        for results in self._results:
            described, start = hand_over(results, arena, start, request.output_end)
            encoded.append(described)
        return BurstReply(results=encoded)

    @contextmanager
    def _steady(self) -> Iterator[None]:
        """Pauses the garbage collector.

        On a GPU it pins every runner to one core, since cores differ in launch cost.
        """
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


def _recorded_event() -> Any:
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def _time_without_a_core(device: torch.device) -> int:
    """Nanoseconds that the process has waited for a core.

    On a GPU only the launching thread counts, and reading all would take as long as a burst's calls.
    """
    total = 0
    for thread in Path("/proc/self/task").iterdir() if device.type == "cpu" else [Path("/proc/thread-self")]:
        with suppress(OSError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total


def _spread_threads(cores: set[int]) -> None:
    """Moves OpenMP's threads off the main thread's core.

    Woken together, they can land on one core, and spin for milliseconds waiting for each other.
    """
    first = {min(cores)}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores - first)
    os.sched_setaffinity(0, first)
    os.sched_setaffinity(0, cores)
