"""Turns any task into one that checks and times gradients: a call is a forward and a backward pass."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate, ProblemError

from ...runtime.tensors.tree import map_tensors, tensors
from ..task import Case, Inputs, Model, Task
from ..tensors.contents import input_tensors
from .autograd_uses import Passes, floating

UPSTREAM = "upstream_gradients"
"""The keyword argument that carries a gradient for each floating-point output."""
_USE = "use_of_autograd"
"""The keyword argument that names a method of `Passes`, and holds its arguments."""
_REMEMBERED_CASES = 256


class BackwardTask(Task):
    """Gradients are compared with autograd's, so a checker of the forward task has no say."""

    has_gradients = True

    def __init__(self, forward: Task) -> None:
        self.vector_for_scalar = forward.vector_for_scalar
        self._forward = forward
        self.cases = forward.cases
        self.index_names = forward.index_names
        self.rng = forward.rng
        self.tolerances = forward.tolerances
        self.allow_tf32 = forward.allow_tf32
        self.allow_reused_outputs = forward.allow_reused_outputs
        self.ranking = forward.ranking
        self.random_rounds = forward.random_rounds
        self._outputs: dict[str, list[torch.Tensor]] = {}

    def random_case(self, rng: random.Random) -> Case:
        return self._forward.random_case(rng)

    def build_reference(self, case: Case, device: torch.device) -> Model:
        reference = self._forward.build_reference(case, device)
        return _WithGradients(reference, {name: name for name in _trainable(reference)})

    def users_module(self, reference: Any) -> Model:
        return self._forward.users_module(reference.model)

    def users_arguments(self, inputs: Inputs) -> Inputs:
        return Inputs(inputs.args, {name: value for name, value in inputs.kwargs.items() if name != UPSTREAM})

    def import_candidate(self, source: str, folder: Path) -> ModuleType:
        return self._forward.import_candidate(source, folder)

    def build_candidate(self, module: ModuleType, case: Case, device: torch.device) -> Model:
        candidate = self._forward.build_candidate(module, case, device)
        with torch.random.fork_rng(devices=[]):
            reference = self._forward.build_reference(case, torch.device("cpu"))
        return _WithGradients(candidate, _counterparts(_trainable(reference), _trainable(candidate)))

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        inputs = self._forward.make_inputs(case, device)
        upstream = [torch.randn_like(output, device=device) for output in self._outputs_of(case, inputs, device)]
        return Inputs(inputs.args, inputs.kwargs | {UPSTREAM: upstream})

    def _outputs_of(self, case: Case, inputs: Inputs, device: torch.device) -> list[torch.Tensor]:
        """The shapes and dtypes of the floating-point outputs, found by running the reference once."""
        key = json.dumps([case.init, case.inputs], default=repr)
        if key not in self._outputs:
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.no_grad():
                args, kwargs = map_tensors(torch.clone, inputs)
                outputs = floating(tensors(self._forward.build_reference(case, device)(*args, **kwargs)))
            if not outputs:
                raise ProblemError("The reference has no floating-point output, so it has no gradients.")
            if len(self._outputs) >= _REMEMBERED_CASES:
                self._outputs.clear()
            self._outputs[key] = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in outputs.values()]
        return self._outputs[key]


def without_gradients(inputs: Inputs) -> Inputs:
    """The same call, as a forward pass under `no_grad`."""
    return Inputs(inputs.args, inputs.kwargs | {UPSTREAM: None})


def in_use(inputs: Inputs, use: Callable[..., Any], *details: Any) -> Inputs:
    """The same call, made by another method of `Passes`."""
    return Inputs(inputs.args, inputs.kwargs | {_USE: (use.__name__, *details)})


def gradient_sources(reference: Model, inputs: Inputs) -> tuple[list[str], list[str]]:
    """The labels of the inputs, and of the parameters, that get a gradient."""
    assert isinstance(reference, _WithGradients)
    given = input_tensors(without_gradients(inputs))
    return [*floating(given)], [*reference.parameter_names]


class _WithGradients(torch.nn.Module):
    """Returns the model's output, and the gradient of each floating-point input and each parameter."""

    def __init__(self, model: Any, parameter_names: dict[str, str]) -> None:
        super().__init__()
        self.model = model
        self.parameter_names = parameter_names
        self._writes_to_inputs = False

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if (upstream := kwargs.pop(UPSTREAM)) is None:
            return {"forward": self.model(*args, **kwargs)}
        use, *details = kwargs.pop(_USE, (Passes.once.__name__,))
        parameters = {label: self.model.get_parameter(name) for label, name in self.parameter_names.items()}
        with torch.enable_grad():
            return getattr(Passes(self._call, parameters, Inputs(args, kwargs), upstream), use)(*details)

    def _call(self, inputs: Inputs) -> Any:
        """Calls the model. Autograd forbids writes to a leaf, so a model that writes to its inputs gets copies."""
        if not self._writes_to_inputs:
            try:
                return self.model(*inputs.args, **inputs.kwargs)
            except RuntimeError as error:
                if "leaf Variable" not in str(error):
                    raise
                self._writes_to_inputs = True
        args, kwargs = map_tensors(torch.clone, inputs)
        return self.model(*args, **kwargs)


def _counterparts(reference: dict[str, torch.Tensor], candidate: dict[str, torch.Tensor]) -> dict[str, str]:
    """The candidate's name for each parameter: the same name, or else the next unclaimed one of that shape."""
    renamed = [name for name in candidate if name not in reference]
    names = {}
    for label, parameter in reference.items():
        fitting = [name for name in renamed if candidate[name].shape == parameter.shape]
        if label in candidate:
            names[label] = label
        elif fitting:
            names[label] = fitting[0]
            renamed.remove(fitting[0])
        else:
            raise InvalidCandidate(
                f"Gradients are checked, so the candidate needs a trainable parameter for `{label}`, "
                f"of shape {list(parameter.shape)}.",
                "missing_parameter",
            )
    return names


def _trainable(model: Model) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters() if isinstance(model, torch.nn.Module) else []
    return {name: parameter for name, parameter in parameters if parameter.requires_grad}
