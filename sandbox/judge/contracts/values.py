"""Every element is within its bound of the truth, and the generators end as the reference leaves them."""

import torch

from ....problems.compare.bounds import has_few_elements
from ....problems.compare.elements import Target, count_true, reference_errs_as_much, worst_error
from ....problems.compare.error_patterns import error_text, with_pattern
from ....problems.compare.native import NativeResult
from ....problems.tensors.contents import input_tensors
from ....problems.tensors.effects import replacement_of
from ....runtime.tensors.kinds import as_bits, comparable, same_bits
from ...machine_faults import LOW_MEMORY
from ..calls import Answer, Call
from ..faults import Rejected
from .base import Contract

_CALIBRATION_CALLS = 4
_CALLS_JUDGED_IN_FP64 = 2


class ValuesContract(Contract):
    needs_fp64 = True

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        assert native
        got = self._of_right_form(call, native, answer, values=True)
        if not self._clearly_right(got, native):
            self._rule_on_values(call, native, got)
        if answer.generators and answer.generators != native.state and self.reference.has_drawn(call, native):
            raise Rejected("incorrect", "rng_state", "The output is right, but the generator's state is not.")

    def _clearly_right(self, got: dict[str, torch.Tensor], native: NativeResult) -> bool:
        """Whether the answer is within half the bound of the native run, which makes the fp64 run needless.

        The reference errs by a quarter of the bound at most.
        """
        memory = self.reference.memory
        if self.reference.stateful:
            return False
        if memory.right_calls and all(same_bits(got[path], rough) for path, rough in native.tensors.items()):
            return True
        if memory.calls_in_fp64 < _CALLS_JUDGED_IN_FP64 or got.keys() != memory.bounds.keys():
            return False
        for path, rough in native.tensors.items():
            halved = Target(rough, rough, memory.bounds[path].halved(), median_bound=memory.median_bounds[path])
            if worst_error(path, got[path], halved.narrowed_for(got[path])).wrong:
                return False
        return True

    def _targets(self, call: Call, native: NativeResult) -> dict[str, Target]:
        if (
            not self.reference.memory.calls_in_fp64
            and not self.reference.stateful
            and any(map(has_few_elements, native.tensors.values()))
        ):
            for _ in range(_CALIBRATION_CALLS):
                other = self.context.new_call(self.reference.case, "calibration")
                self.reference.oracle.targets(
                    other.inputs, other.seed, self.reference.run(other), self.reference.case.name
                )
        targets = self.reference.oracle.targets(call.inputs, call.seed, native, self.reference.case.name)
        self.reference.memory.calls_in_fp64 += 1
        self.weaker_truth = self.reference.oracle.weaker_truth or self.weaker_truth
        if self.reference.oracle.lacked_memory:
            self.context.warn(LOW_MEMORY, "The run in fp64 was left out for want of memory.")
        self.reference.memory.bounds = {path: target.bound for path, target in targets.items()}
        self.reference.memory.median_bounds = {path: target.median_bound for path, target in targets.items()}
        if swamped := [path for path, target in targets.items() if target.swamped]:
            remedy = "--no-tf32, or a --tolerance" if native.tf32 else "a higher precision, or a --tolerance"
            self.ill_conditioned = (
                f"The reference amplifies its own rounding: the bound of {swamped[0]} had to be "
                f"{targets[swamped[0]].bound.atol:.2g}, over a quarter of its typical size. Try {remedy} of your own."
            )
        return targets

    def _rule_on_values(self, call: Call, native: NativeResult, got: dict[str, torch.Tensor]) -> None:
        targets = {path: target.narrowed_for(got[path]) for path, target in self._targets(call, native).items()}
        oracle, thorough = self.reference.oracle, self.reference.memory.calls_in_fp64 <= _CALLS_JUDGED_IN_FP64
        errors = [worst_error(path, got[path], target) for path, target in targets.items()]
        if any(error.wrong for error in errors) and (unwritten := oracle.unwritten()):
            self.context.warn("unwritten_padding", padding_note(unwritten))
            got = got | {path: _overlaid(got[path], mask, native.tensors[path]) for path, mask in unwritten.items()}
            errors = [worst_error(path, got[path], target) for path, target in targets.items()]
        wrong = {error.output: got[error.output] for error in errors if error.wrong}
        if wrong and not oracle.explains(wrong, targets, thorough=thorough):
            if all(reference_errs_as_much(error, targets[error.output]) for error in errors if error.wrong):
                message = "It cannot be told whether the candidate is right: the reference is about as far off."
                raise Rejected("problem_error", "ill_conditioned", f"{message} {self.ill_conditioned}")
            found = [with_pattern(error, got[error.output], targets[error.output]) for error in errors if error.wrong]
            text = "\n".join(map(error_text, found[:3]))
            for path, given in input_tensors(call.inputs).items():
                for name, deed in ((path, f"writes to {path} in place"), (replacement_of(path), f"replaces {path}")):
                    if name in wrong and same_bits(got[name], comparable(given)) and not text.startswith("The ref"):
                        text = f"The reference {deed}, and the candidate does not.\n{text}"
            if oracle.weaker_truth:
                text += f"\n{oracle.weaker_truth} A kernel that is more accurate than that may be refused."
            raise Rejected("incorrect", "mismatch", text, errors=found)
        for error in errors:
            known = self.worst.get(error.output)
            if not error.wrong and (known is None or error.error * known.bound > known.error * error.bound):
                self.worst[error.output] = error


def padding_note(unwritten: dict[str, torch.Tensor]) -> str:
    counts = [f"{count_true(mask):,} of {mask.numel():,} elements of {path}" for path, mask in unwritten.items()]
    return f"The reference never writes {'; '.join(counts[:4])}. They have no defined value, and were not compared."


def _overlaid(tensor: torch.Tensor, mask: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() > 1:
        return other.where(mask, tensor)
    return as_bits(other).where(mask, as_bits(tensor)).view(tensor.dtype)
