"""What every contract has in common."""

from abc import ABC, abstractmethod

import torch

from ....problems.compare.elements import EXACT, Target, form_fault, worst_error
from ....problems.compare.oracle import NativeResult, same_bits
from ....problems.findings import OutputError
from ....problems.tensors.tree import input_tensors, leaves, tensors
from ..calls import Answer, Call
from ..faults import Rejected
from ..reference import Reference


class Contract(ABC):
    needs_fp64 = False
    needs_reference = True
    """Otherwise the reference is run only to keep its state."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.context = reference.context
        self.worst: dict[str, OutputError] = {}
        """For each output, the right element that came closest to its bound."""
        self.ill_conditioned: str | None = None
        """Says why, once a bound was too wide to mean much."""

    @abstractmethod
    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        """Raises `Rejected` unless the answer is right."""

    def _of_right_form(
        self, call: Call, native: NativeResult, answer: Answer, *, values: bool
    ) -> dict[str, torch.Tensor]:
        """The tensors to compare, once the structure, shapes, dtypes and untouched inputs are right."""
        outputs = dict(leaves(answer.output, "output"))
        if self.context.task.vector_for_scalar:
            for path, tensor in tensors(answer.output, "output").items():
                if tensor.shape == (1,) and path in native.tensors and native.tensors[path].ndim == 0:
                    outputs[path] = tensor[0]
                    self.context.warn("scalar_shape", f"{path} has the shape [1], where the reference's is a scalar.")
        if fault := form_fault(outputs, native.outputs, values=values):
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
