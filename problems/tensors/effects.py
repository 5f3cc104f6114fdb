"""What a call did to its arguments: it may write to the tensors in them, or put other things in their place."""

from typing import Any

import torch

from ...runtime.tensors.memory import same_view
from ..task import Inputs
from .contents import input_leaves, input_tensors

KEPT = Ellipsis
"""Stands for the very tensor that was passed at that place."""


class ArgumentWatch:
    """Notes what a call's arguments hold before the call, to find what the call changed."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.given = {path: tensor.detach() for path, tensor in input_tensors(inputs).items()}

    def held(self) -> dict[str, Any]:
        """Every leaf that the arguments hold now."""
        return {path: KEPT if self._is_given(path, leaf) else leaf for path, leaf in input_leaves(self._inputs).items()}

    def _is_given(self, path: str, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and path in self.given and same_view(leaf, self.given[path])


def results_of(outputs: dict[str, Any], held: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors that a call handed to its caller, by returning them or by putting them into an argument."""
    found = outputs | {replacement_of(path): leaf for path, leaf in held.items()}
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, torch.Tensor)}


def replacement_of(path: str) -> str:
    return f"the new {path}"
