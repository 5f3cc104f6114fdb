"""New inputs for timed calls, and the checks of their results. Neither needs the device alone."""

from dataclasses import replace

from ....problems.task import Case
from ....problems.tensors.tree import byte_count, clone_tensors
from ..calls import Answer, Call
from ..checks.diagnosis import after_right_calls
from ..faults import Rejected
from ..pair import ModelPair

_GPU_SHARE, _CPU_BYTES = 1 / 64, 2**26


class CallSupply:
    """As far as a little memory allows, calls are drawn before the timing and checked after it."""

    def __init__(self, pair: ModelPair, case: Case, expected_calls: int) -> None:
        self._pair, self._case = pair, case
        self._spare_bytes = (pair.context.request.environment.memory_bytes or 0) * _GPU_SHARE or _CPU_BYTES
        self._unchecked: list[tuple[Call, Answer]] = []
        fitting = expected_calls and int(self._spare_bytes // (byte_count(self.draw(1)[0].inputs) + 1))
        self._ahead = self.draw(min(expected_calls, fitting)) if fitting else []
        self.calls_taken = 0

    def draw(self, count: int) -> list[Call]:
        return self._pair.context.new_calls(self._case, "timing", count)

    def take(self, count: int) -> list[Call]:
        """No call is given twice."""
        self.calls_taken += count
        calls, self._ahead = self._ahead[:count], self._ahead[count:]
        return calls + self.draw(count - len(calls)) if len(calls) < count else calls

    def check(self, call: Call, answer: Answer) -> None:
        """Now, or in `finish`."""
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
            self._pair.context.worker.show_life()
            self._rule(*self._unchecked.pop(0))

    def _rule(self, call: Call, answer: Answer) -> None:
        pair = self._pair
        try:
            pair.rule(call, pair.expect(call), answer)
        except Rejected as rejection:
            if rejection.verdict.status == "problem_error":
                raise
            rejection.amended(before="A timed call was wrong.")
            raise after_right_calls(rejection, pair.memory.right_calls, pair.stateful) from None
