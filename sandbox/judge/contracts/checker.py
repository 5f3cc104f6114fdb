"""The problem's own checker decides."""

import torch

from ....problems.compare.native import NativeResult
from ....runtime.tensors.tree import clone_tensors, tensors
from ..calls import Answer, Call
from ..faults import Rejected
from .base import Contract


class CheckerContract(Contract):
    needs_reference = False

    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        assert self.context.task.checker
        if any(tensor.is_meta for tensor in tensors(answer.output).values()):
            raise Rejected("incorrect", "wrong_shape", "The output is far larger than the reference's.")
        try:
            with torch.no_grad():
                complaint = self.context.task.checker(clone_tensors(call.inputs), answer.output)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The audit has shown that the checker works on a right output.
            complaint = f"The problem's checker could not read the output: {type(error).__name__}: {error}"
        if complaint:
            raise Rejected("incorrect", "checker_failed", str(complaint)[:2000])
