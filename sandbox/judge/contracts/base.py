"""What every contract has in common."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from ....problems.compare.elements import Target, worst_error
from ....problems.compare.native import CallEffects, NativeResult
from ....problems.findings import OutputError
from ....problems.tensors.contents import input_tensors
from ....problems.tensors.effects import KEPT
from ....runtime.tensors.compare import EXACT, form_fault
from ....runtime.tensors.kinds import comparable, same_bits
from ....runtime.tensors.tree import tensors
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
        self.weaker_truth: str | None = None
        """Says in what way, once a truth was less than a run in fp64."""

    @abstractmethod
    def rule(self, call: Call, native: NativeResult | None, answer: Answer) -> None:
        """Raises `Rejected` unless the answer is right."""

    def _of_right_form(
        self, call: Call, native: NativeResult, answer: Answer, *, values: bool
    ) -> dict[str, torch.Tensor]:
        """The tensors to compare, once the structure, shapes, dtypes and untouched inputs are right."""
        outputs = dict(answer.effects.outputs)
        if self.context.task.vector_for_scalar:
            for path, tensor in tensors(answer.output, "output").items():
                if tensor.shape == (1,) and path in native.tensors and native.tensors[path].ndim == 0:
                    outputs[path] = tensor[0]
                    self.context.warn("scalar_shape", f"{path} has the shape [1], where the reference's is a scalar.")
        if fault := form_fault(outputs, native.effects.outputs, values=values):
            raise Rejected("incorrect", fault.code, fault.message)
        before, after = input_tensors(call.inputs), answer.effects.given
        held = _held_alike(native, answer, values=values)
        for path, tensor in after.items():
            if path not in native.written and not same_bits(tensor, before[path]):
                original = comparable(before[path])
                changed = worst_error(path, comparable(tensor), Target(original, original, EXACT))
                message = (
                    f"It overwrites {path} ({changed.wrong:,} elements, one at {changed.index}), which the reference "
                    "leaves as it was. Write to a new tensor."
                )
                raise Rejected("incorrect", "input_modified", message, errors=[changed])
        return CallEffects(outputs, after, held).compared(native.written)


def _held_alike(native: NativeResult, answer: Answer, *, values: bool) -> dict[str, Any]:
    """What the candidate's arguments hold after the call, at each place where the reference put a new tensor."""
    theirs, ours, given = answer.effects.held, native.effects.held, answer.effects.given
    advice = "Whatever the reference does to a cache, dict, list or other object that it is passed, do the same."
    if differing := [path for path in ours | theirs if (path in ours) != (path in theirs)]:
        who = (
            "The reference leaves {}, and the candidate does not"
            if differing[0] in ours
            else "Only the candidate leaves {}"
        )
        raise Rejected("incorrect", "argument_mismatch", f"{who.format(differing[0][:200])} behind. {advice}")
    resolved = {path: given.get(path) if leaf is KEPT else leaf for path, leaf in theirs.items()}
    for path, leaf in ours.items():
        if leaf is KEPT and not (theirs[path] is KEPT or _is_copy(theirs[path], given[path])):
            message = f"It puts something else in the place of {path}, and the reference keeps that tensor. {advice}"
            raise Rejected("incorrect", "argument_mismatch", message)
    changed = {path: leaf for path, leaf in ours.items() if leaf is not KEPT}
    if fault := form_fault({path: resolved[path] for path in changed}, changed, values=values):
        raise Rejected("incorrect", "argument_mismatch", f"After the call: {fault.message} {advice}")
    return {path: resolved[path] for path in changed}


def _is_copy(leaf: Any, tensor: torch.Tensor) -> bool:
    return isinstance(leaf, torch.Tensor) and not leaf.is_meta and same_bits(leaf, tensor)
