"""A runner's model beside a reference in the same state: each call goes to both, and a contract compares them."""

from typing import Any

from ...problems.compare.oracle import NativeResult
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Case
from ..ipc.arena import Layout
from ..ipc.messages import BuildModel, CallMode
from .calls import Answer, Call
from .context import AttemptContext
from .contracts.base import Contract
from .faults import Rejected
from .reference import CaseMemory, Reference
from .runners import RunnerHandle

_LARGEST_CHECKED_OUTPUT = 2**34


class ModelPair:
    def __init__(
        self, context: AttemptContext, runner: RunnerHandle, contract: type[Contract], *, stateful: bool
    ) -> None:
        self.context = context
        self.runner = runner
        self.stateful = stateful
        self.reference = Reference(context, stateful=stateful)
        self.contract = contract(self.reference)
        self._skips_reference = not (contract.needs_reference or stateful)
        self._built_for: dict[str, Any] | None = None

    @property
    def case(self) -> Case:
        return self.reference.case

    @property
    def memory(self) -> CaseMemory:
        return self.reference.memory

    def start(self, case: Case, *, afresh: bool = False) -> None:
        """Builds both models, unless those at hand serve this case too."""
        self.reference.case = case
        if afresh or self._built_for != case.init:
            self._built_for = None
            self.runner.send(BuildModel(init=case.init, seed=self.context.weight_seed))
            self.reference.oracle = self.context.new_oracle(case)
            if self.contract.needs_fp64:
                self.reference.oracle.prepare_fp64()
            self.runner.receive()
            self._built_for = self.runner.built_for = case.init

    def check(self, call: Call, mode: CallMode = "plain") -> Answer:
        """Raises `Rejected` unless the runner's answer to this call is right."""
        native = self.expect(call)
        answer = self.answer(call, mode)
        self.rule(call, native, answer)
        return answer

    def expect(self, call: Call) -> NativeResult | None:
        """None where the contract does without it: the reference may be slow."""
        if self._skips_reference:
            self.memory.output_bytes = self.memory.output_bytes or Layout(call.inputs, 0).end or 1
            return None
        native = self.reference.run(call)
        with self.context.problem_code():
            self.memory.output_bytes = max(self.memory.output_bytes, Layout(native.returned, 0).end, 1)
        self.memory.written |= native.written.keys()
        return native

    def answer(
        self, call: Call, mode: CallMode = "plain", plan: NoisePlan | None = None, *, retried: bool = False
    ) -> Answer:
        # A stateful model may keep its input, so it cannot be given the shared buffer itself.
        copy_inputs = self.stateful or self.runner.role == "sanitized"
        answer = self.context.calls.call(
            self.runner, call, self.memory.output_bytes, mode, copy_inputs=copy_inputs, plan=plan
        )
        self.memory.seconds = answer.seconds
        if self._skips_reference:
            # The output's size was a guess. If it did not fit, make room and call again.
            guessed, needed = self.memory.output_bytes, Layout(answer.output, 0).end
            if needed > _LARGEST_CHECKED_OUTPUT:
                raise Rejected("incorrect", "wrong_shape", f"The output takes {needed / 2**30:,.0f} GiB.")
            self.memory.output_bytes = max(needed, 1)
            if needed > guessed and not retried:
                return self.answer(call, mode, plan, retried=True)
        return answer

    def pass_over(self, call: Call) -> None:
        """Keeps a stateful reference in step through a call whose output is not looked at."""
        if self.stateful and (native := self.expect(call)):
            self.reference.oracle.targets(call.inputs, call.seed, native, self.case.name)

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        if answer.overrun:
            message = f"It writes {answer.overrun}. Guard the last block: the size is not a multiple of every tile."
            raise Rejected("incorrect", "out_of_bounds_write", message)
        self.contract.rule(call, native, answer)
        self.memory.right_calls += 1

    def is_right(self, call: Call, native: NativeResult | None, answer: Answer) -> bool:
        try:
            self.rule(call, native, answer)
        except Rejected:
            return False
        return True
