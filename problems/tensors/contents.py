"""The tensors and plain values that a call's arguments, or a model, hold."""

from typing import Any

import torch

from ...runtime.tensors.kinds import dense_parts
from ...runtime.tensors.tree import leaves, tensors
from ..task import Inputs

_MODULE_INTERNALS = {"_modules", "_parameters", "_buffers", "_flat_weights"}


def input_leaves(inputs: Inputs) -> dict[str, Any]:
    return dict([*leaves(inputs.args, "input"), *leaves(inputs.kwargs, "input")])


def input_tensors(inputs: Inputs) -> dict[str, torch.Tensor]:
    return tensors(inputs.args, "input") | tensors(inputs.kwargs, "input")


def model_state(model: object) -> dict[str, Any]:
    """Every tensor and number that a model holds, by name."""
    state = {}
    for prefix, module in model.named_modules() if isinstance(model, torch.nn.Module) else []:
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        for name, value in (module._parameters | module._buffers | own).items():
            state |= leaves(value, f"{prefix}.{name}".lstrip("."), outside=(id(model), id(module)))
    return {name: leaf for name, leaf in state.items() if isinstance(leaf, torch.Tensor | int | float | None)}


def byte_count(value: Any) -> int:
    return sum(part.nbytes for tensor in tensors(value).values() for part in dense_parts(tensor))
