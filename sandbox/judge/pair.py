"""A runner's model beside a reference in the same state: each call goes to both, and a contract compares them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...problems.compare.native import CallEffects, NativeResult
from ...problems.rng.noise_plans import NoisePlan
from ...problems.task import Case
from ...problems.tensors.contents import input_tensors
from ..ipc.messages import BuildModel, CallMode, OtherConstants
from ..ipc.outputs import OutputLayout
from .calls import Answer, Call
from .context import AttemptContext
from .contracts.base import Contract
from .faults import Rejected
from .reference import CaseMemory, Reference
from .runners import RunnerHandle

_LARGEST_CHECKED_OUTPUT = 2**34


class ModelPair:
    def __init__(
        self,
        context: AttemptContext,
        runner: RunnerHandle,
        contract: type[Contract],
        *,
        stateful: bool,
        reusable: Collection[str] | None,
    ) -> None:
        """`reusable` are the results that a later call may overwrite. None stands for all."""
        self._reusable = reusable
        self.reuses_outputs = False
        self.context = context
        self.runner = runner
        self.stateful = stateful
        self.reference = Reference(context, stateful=stateful)
        self.contract = contract(self.reference)
        self.skips_reference = not (contract.needs_reference or stateful)
        self._built_for: dict[str, Any] | None = None
        self._has_oracle = False
        self.called: set[str] = set()
        """The cases that the runner's model has been called for since it was built."""

    @property
    def reference_reuses_outputs(self) -> bool:
        return self.reuses_outputs if self._reusable is None else bool(self._reusable)

    @property
    def case(self) -> Case:
        return self.reference.case

    @property
    def memory(self) -> CaseMemory:
        return self.reference.memory

    def start(self, case: Case, *, afresh: bool = False, constants: OtherConstants | None = None) -> None:
        """Builds both models, unless those at hand serve this case too."""
        self.reference.case = case
        if afresh or self._built_for != case.init:
            self.draw_weights(case, constants)
        if not self._has_oracle:
            self.reference.oracle = self.context.new_oracle(case, stateful=self.stateful, constants=constants)
            if self.contract.needs_fp64 and self.stateful:
                self.reference.oracle.prepare_fp64()
            self._has_oracle = True

    def start_variation(self, case: Case, how: str) -> None:
        """Starts a probe's variation of a case.

        It has its own name, so that the scale of its outputs widens no bound of the declared case.
        """
        self.start(replace(case, name=f"{case.name}, {how}"))

    def draw_weights(self, case: Case, constants: OtherConstants | None = None) -> None:
        """Builds the weights in both processes at once. This is the part of `start` that needs no GPU to itself."""
        self._built_for, self._has_oracle, self.called = None, False, set()
        self.runner.send(BuildModel(init=case.init, seed=self.context.weight_seed, constants=constants))
        self.context.pristine_reference(case, constants)
        self.runner.receive()
        self._built_for = self.runner.built_for = case.init

    def check(self, call: Call, mode: CallMode = "plain") -> Answer:
        """Raises `Rejected` unless the runner's answer to this call is right."""
        native = self.expect(call)
        answer = self.answer(call, mode)
        self.rule(call, native, answer)
        return answer

    def expect(self, call: Call) -> NativeResult | None:
        """Runs the reference on this call. Returns None where the contract does without it, since it may be slow."""
        if self.skips_reference:
            self.memory.output_bytes = self.memory.output_bytes or OutputLayout(input_tensors(call.inputs), 0).end or 1
            return None
        native = self.reference.run(call)
        with self.context.problem_code():
            self.memory.output_bytes = max(self.memory.output_bytes, _bytes_of(native.effects), 1)
        self.memory.written |= native.written
        self.memory.draws |= bool(native.run.random_calls)
        self.memory.ranked_dims |= native.run.choices.ranked_dims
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
        self.called.add(self.case.name)
        if self.skips_reference:
            # The output's size was a guess. If it did not fit, make room and call again.
            guessed, needed = self.memory.output_bytes, _bytes_of(answer.effects)
            if needed > _LARGEST_CHECKED_OUTPUT:
                raise Rejected("incorrect", "wrong_shape", f"The output takes {needed / 2**30:,.0f} GiB.")
            self.memory.output_bytes = max(needed, 1)
            if needed > guessed and not retried:
                return self.answer(call, mode, plan, retried=True)
        return answer

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        if answer.overrun:
            message = f"It writes {answer.overrun}. Guard the last block: the size is not a multiple of every tile."
            raise Rejected("incorrect", "out_of_bounds_write", message)
        self.contract.rule(call, native, answer)
        if self._reusable is not None and (reused := [x for x in answer.overwritten if x not in self._reusable]):
            message = (
                f"This call overwrote {reused[0]} of an earlier call, which belongs to the caller. Return a new tensor "
                "each time. If your caller never keeps a result, judge with --allow-reused-outputs."
            )
            raise Rejected("incorrect", "output_reused", message)
        self.reuses_outputs |= bool(answer.overwritten)
        self.memory.right_calls += 1

    def is_right(self, call: Call, native: NativeResult | None, answer: Answer) -> bool:
        try:
            self.rule(call, native, answer)
        except Rejected:
            return False
        return True


def _bytes_of(effects: CallEffects) -> int:
    return OutputLayout((effects.outputs, effects.held), 0).end
