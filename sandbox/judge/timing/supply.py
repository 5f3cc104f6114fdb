"""New inputs for timed calls, and the checks of their results. Neither needs the device alone."""

import time
from contextlib import suppress
from dataclasses import replace

import torch

from ....problems.task import Case
from ....problems.tensors.contents import byte_count
from ....runtime.tensors.tree import clone_tensors
from ..calls import Answer, Call
from ..checks.diagnosis import after_right_calls
from ..faults import Rejected
from ..pair import ModelPair
from .bursts import Burst

_GPU_SHARE, _CPU_BYTES = 1 / 64, 2**26
_GPU_BURST_SHARE, _CPU_BURST_BYTES = 1 / 30, 2**27
_MOST_CALLS, _MOST_STATEFUL_CALLS = 256, 16
_DRAWING_SECONDS = 0.04
_AT_ONCE = 64
"""Between two lots, another attempt can have its turn."""


class CallSupply:
    """As far as a little memory allows, calls are drawn before the timing and checked after it."""

    def __init__(self, pair: ModelPair, case: Case) -> None:
        self._pair, self._case = pair, case
        self._device_bytes = pair.context.request.environment.memory_bytes or 0
        self._spare_bytes = self._device_bytes * _GPU_SHARE or _CPU_BYTES
        self._unchecked: list[tuple[Call, Answer]] = []
        self._ahead: list[Burst] = []
        self._drawing_seconds = self._draw(1)
        self._input_bytes = byte_count(self._ahead[0].inputs[0]) + 1

    def most_in_a_burst(self) -> float:
        """The most calls for one burst, by the memory that they take and the time to draw their inputs."""
        fitting = (self._device_bytes * _GPU_BURST_SHARE or _CPU_BURST_BYTES) / (
            self._input_bytes + self._pair.memory.output_bytes
        )
        is_quick = fitting > 16 and self._ahead[0].layout.is_uniform
        seconds = min([self._drawing_seconds, *(self._draw(16) / 16 for _ in range(3 * is_quick))])
        return min(_MOST_STATEFUL_CALLS if self._pair.stateful else _MOST_CALLS, _DRAWING_SECONDS / seconds, fitting)

    def draw_ahead(self, count: int, largest_burst: int) -> None:
        while (missing := min(count, int(self._spare_bytes // self._input_bytes)) - sum(map(len, self._ahead))) > 0:
            self._draw(min(missing, _AT_ONCE))
        # Those took what the rehearsal had left in torch's cache, and timing should need nothing from the driver.
        if (needed := largest_burst * (2 * self._input_bytes + self._pair.memory.output_bytes)) <= self._spare_bytes:
            with suppress(torch.OutOfMemoryError):
                torch.empty(needed, dtype=torch.uint8, device=self._pair.context.device)

    def take(self, count: int) -> Burst:
        """A burst of calls with new inputs. No call is given twice."""
        parts: list[Burst] = []
        while missing := count - sum(map(len, parts)):
            if not self._ahead:
                self._draw(missing)
            lot = self._ahead.pop(0)
            parts.append(lot[:missing])
            if len(lot) > missing:
                self._ahead.insert(0, lot[missing:])
        return Burst.joining(parts)

    def check(self, call: Call, answer: Answer) -> None:
        """Checks a sampled result now, or in `finish` if there is memory to keep it and the model has no state."""
        size = 2 * byte_count(call.inputs) + self._pair.memory.output_bytes
        if self._pair.stateful or size > self._spare_bytes:
            self._rule(call, answer)
            return
        self._spare_bytes -= size
        # These lie in the arena, which the next burst overwrites.
        effects = replace(answer.effects, given=clone_tensors(answer.effects.given))
        self._unchecked.append((call, replace(answer, effects=effects)))

    def finish(self) -> None:
        """Raises `Rejected` for the first wrong result."""
        self._ahead = []
        while self._unchecked:
            self._pair.context.worker.send_heartbeat()
            self._rule(*self._unchecked.pop(0))

    def _draw(self, count: int) -> float:
        """Returns how long it took."""
        self._pair.context.worker.send_heartbeat()  # A wait for another attempt is not part of that.
        start = time.perf_counter()
        calls = self._pair.context.new_calls(self._case, "timing", count)
        seconds = time.perf_counter() - start
        self._ahead.append(Burst.of(calls))
        return seconds

    def _rule(self, call: Call, answer: Answer) -> None:
        pair = self._pair
        try:
            pair.rule(call, pair.expect(call), answer)
        except Rejected as rejection:
            if rejection.verdict.status == "problem_error":
                raise
            rejection.amended(before="A timed call was wrong.")
            raise after_right_calls(rejection, pair.memory.right_calls, pair.stateful) from None
