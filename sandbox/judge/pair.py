"""A runner's model beside a reference in the same state, and the ruling on each of its calls."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ...problems.compare.bounds import Bound, has_few_elements
from ...problems.compare.elements import EXACT, Target, form_fault, reference_errs_as_much, worst_error
from ...problems.compare.error_patterns import error_text, with_pattern
from ...problems.compare.oracle import NativeResult, Oracle, same_bits
from ...problems.findings import OutputError
from ...problems.rng import distribution
from ...problems.task import Case, Inputs
from ...problems.tensors.seeds import GeneratorState, generator_state, seed_all
from ...problems.tensors.tree import clone_tensors, input_tensors, leaves, tensors
from ..ipc.arena import Layout
from ..ipc.messages import CallMode
from .calls import Answer, Bench, Call
from .faults import Rejected
from .runners import RunnerHandle

_CALIBRATION_CALLS = 4
_CALLS_JUDGED_IN_FP64 = 2
_PLAUSIBILITY_SAMPLES = 16
_LARGEST_CHECKED_OUTPUT = 2**34


@dataclass
class CaseMemory:
    """What earlier calls of one case showed."""

    output_bytes: int = 0
    written: set[str] = field(default_factory=set)
    bounds: dict[str, Bound] = field(default_factory=dict)
    calls_in_fp64: int = 0
    right_calls: int = 0
    seconds: float = 0.0
    """Of the last call."""


class ModelPair:
    def __init__(self, bench: Bench, runner: RunnerHandle, *, stateful: bool, by_distribution: bool) -> None:
        self.bench = bench
        self.runner = runner
        self.stateful = stateful
        self.by_distribution = by_distribution
        self.worst: dict[str, OutputError] = {}
        self.ill_conditioned: str | None = None
        """Says why, once a bound was too wide to mean much."""
        self._memories: dict[str, CaseMemory] = {}
        self._built_for: dict[str, Any] | None = None

    @property
    def memory(self) -> CaseMemory:
        return self._memories.setdefault(self.case.name, CaseMemory())

    def start(self, case: Case, *, afresh: bool = False) -> None:
        """Builds both models, unless those at hand serve this case too."""
        self.case = case
        if afresh or self._built_for != case.init:
            self._built_for = None
            self.runner.send("build", case=asdict(case), seed=self.bench.weight_seed)
            self.oracle: Oracle = self.bench.new_oracle(case)
            if not self.bench.task.checker and not self.by_distribution:
                self.oracle.prepare_fp64()
            self.runner.receive()
            self._built_for = self.runner.built_for = case.init

    def check(self, call: Call, mode: CallMode = "plain", plan: Any = None) -> Answer:
        """Raises `Rejected` unless the runner's answer to this call is right."""
        native = self.expect(call)
        answer = self.answer(call, mode, plan)
        self.rule(call, native, answer)
        return answer

    def expect(self, call: Call) -> NativeResult | None:
        """None where the problem's own checker decides: the reference may be slow, and is not needed."""
        if self.bench.task.checker and not self.stateful:
            self.memory.output_bytes = self.memory.output_bytes or Layout(call.inputs, 0).end or 1
            return None
        native = self.run_reference(call)
        with self.bench.problem_code():
            self.memory.output_bytes = max(self.memory.output_bytes, Layout(native.returned, 0).end, 1)
        self.memory.written |= native.written.keys()
        return native

    def run_reference(self, call: Call) -> NativeResult:
        with self.bench.problem_code():
            return self.oracle.run_native(call.inputs, call.seed)

    def answer(self, call: Call, mode: CallMode = "plain", plan: Any = None, *, retried: bool = False) -> Answer:
        # A stateful model may keep its input, so it cannot be given the shared buffer itself.
        copy_inputs = self.stateful or self.runner.role == "sanitized"
        answer = self.bench.call(self.runner, call, self.memory.output_bytes, mode, copy_inputs=copy_inputs, plan=plan)
        self.memory.seconds = answer.seconds
        if self.bench.task.checker and not self.stateful:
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
            self.oracle.targets(call.inputs, call.seed, native, self.case.name)

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        if answer.overrun:
            message = f"It writes {answer.overrun}. Guard the last block: the size is not a multiple of every tile."
            raise Rejected("incorrect", "out_of_bounds_write", message)
        if self.bench.task.checker or native is None:
            self._rule_by_checker(call.inputs, answer.output)
        else:
            got = self._of_right_form(call, native, answer)
            if self.by_distribution:
                self._rule_on_plausibility(call, got)
            elif not self._clearly_right(got, native):
                self._rule_on_values(call, native, got)
            self._rule_on_generators(call, native, answer.generators)
        self.memory.right_calls += 1

    def is_right(self, call: Call, native: NativeResult | None, answer: Answer) -> bool:
        try:
            self.rule(call, native, answer)
        except Rejected:
            return False
        return True

    def _rule_by_checker(self, inputs: Inputs, output: Any) -> None:
        assert self.bench.task.checker
        if any(tensor.is_meta for tensor in tensors(output).values()):
            raise Rejected("incorrect", "wrong_shape", "The output is far larger than the reference's.")
        try:
            with torch.no_grad():
                complaint = self.bench.task.checker(clone_tensors(inputs), output)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The audit has shown that the checker works on a right output.
            complaint = f"The problem's checker could not read the output: {type(error).__name__}: {error}"
        if complaint:
            raise Rejected("incorrect", "checker_failed", str(complaint)[:2000])

    def _of_right_form(self, call: Call, native: NativeResult, answer: Answer) -> dict[str, torch.Tensor]:
        outputs = dict(leaves(answer.output, "output"))
        if self.bench.task.vector_for_scalar:
            for path, tensor in tensors(answer.output, "output").items():
                if tensor.shape == (1,) and path in native.tensors and native.tensors[path].ndim == 0:
                    outputs[path] = tensor[0]
                    self.bench.warn("scalar_shape", f"{path} has the shape [1], where the reference's is a scalar.")
        if fault := form_fault(outputs, native.outputs, values=not self.by_distribution):
            raise Rejected("incorrect", fault.code, fault.message)
        for path, before in input_tensors(call.inputs).items():
            if path not in native.written and not same_bits(answer.inputs_after[path], before):
                changed = worst_error(path, answer.inputs_after[path], Target(before, before, EXACT))
                message = (
                    f"It overwrites {path} ({changed.wrong:,} elements, one at {changed.index}), which the reference "
                    "leaves as it was. Write to a new tensor."
                )
                raise Rejected("incorrect", "input_modified", message, errors=[changed])
        return {path: (outputs | answer.inputs_after)[path] for path in native.tensors}

    def _clearly_right(self, got: dict[str, torch.Tensor], native: NativeResult) -> bool:
        """The reference errs by a quarter of the bound at most, so within half of it of the reference is right."""
        memory = self.memory
        if self.stateful:
            return False
        if memory.right_calls and all(same_bits(got[path], rough) for path, rough in native.tensors.items()):
            return True
        if memory.calls_in_fp64 < _CALLS_JUDGED_IN_FP64 or got.keys() != memory.bounds.keys():
            return False
        halved = {path: Target(rough, rough, memory.bounds[path].halved()) for path, rough in native.tensors.items()}
        return not any(worst_error(path, got[path], target).wrong for path, target in halved.items())

    def targets(self, call: Call, native: NativeResult) -> dict[str, Target]:
        if not self.memory.calls_in_fp64 and not self.stateful and any(map(has_few_elements, native.tensors.values())):
            for _ in range(_CALIBRATION_CALLS):
                other = self.bench.new_call(self.case, "calibration")
                self.oracle.targets(other.inputs, other.seed, self.run_reference(other), self.case.name)
        targets = self.oracle.targets(call.inputs, call.seed, native, self.case.name)
        self.memory.calls_in_fp64 += 1
        self.memory.bounds = {path: target.bound for path, target in targets.items()}
        if swamped := [path for path, target in targets.items() if target.swamped]:
            remedy = "--no-tf32, or a --tolerance" if native.tf32 else "a higher precision, or a --tolerance"
            self.ill_conditioned = (
                f"The reference amplifies its own rounding: the bound of {swamped[0]} had to be "
                f"{targets[swamped[0]].bound.atol:.2g}, over a quarter of its typical size. Try {remedy} of your own."
            )
        return targets

    def _rule_on_values(self, call: Call, native: NativeResult, got: dict[str, torch.Tensor]) -> None:
        targets = self.targets(call, native)
        errors = [worst_error(path, got[path], target) for path, target in targets.items()]
        wrong = {error.output: got[error.output] for error in errors if error.wrong}
        if wrong and (self.stateful or not self.oracle.flips_explain(wrong, targets, call.inputs, call.seed, native)):
            if all(reference_errs_as_much(error, targets[error.output]) for error in errors if error.wrong):
                message = "It cannot be told whether the candidate is right: the reference is about as far off."
                raise Rejected("problem_error", "ill_conditioned", f"{message} {self.ill_conditioned}")
            found = [with_pattern(error, got[error.output], targets[error.output]) for error in errors if error.wrong]
            text = "\n".join(map(error_text, found[:3]))
            given = input_tensors(call.inputs)
            if skipped := [path for path in wrong if path in given and same_bits(got[path], given[path])]:
                text = f"The reference writes to {skipped[0]} in place, and the candidate does not.\n{text}"
            raise Rejected("incorrect", "mismatch", text, errors=found)
        for error in errors:
            known = self.worst.get(error.output)
            if not error.wrong and (known is None or error.error * known.bound > known.error * error.bound):
                self.worst[error.output] = error

    def _rule_on_plausibility(self, call: Call, got: dict[str, torch.Tensor]) -> None:
        choice = self.bench.next_seed("thinning")
        samples: dict[str, list[torch.Tensor]] = {path: [] for path in got}
        for _ in range(_PLAUSIBILITY_SAMPLES):
            native = self.run_reference(Call(call.inputs, self.bench.next_seed("samples")))
            for path, kept in samples.items():
                kept.append(distribution.thinned(native.tensors[path], choice))
        for path, kept in samples.items():
            if not distribution.is_plausible(distribution.thinned(got[path], choice), torch.stack(kept)):
                message = (
                    f"{path} is not a plausible draw for its input: its distance from the reference's mean is far "
                    "from that of the reference's own samples. Check the arithmetic and the scale of the noise."
                )
                raise Rejected("incorrect", "wrong_distribution", message)

    def _rule_on_generators(self, call: Call, native: NativeResult, left: GeneratorState | None) -> None:
        if left and not self.by_distribution and left != native.state != self.seeded_state(call):
            raise Rejected("incorrect", "rng_state", "The output is right, but the generator's state is not.")

    def seeded_state(self, call: Call) -> GeneratorState:
        seed_all(call.seed, self.bench.device)
        return generator_state(self.bench.device)
