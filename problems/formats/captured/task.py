"""A folder written by `capture`: KernelBench's format, with saved weights and keyword arguments."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate

from ...task import Case, Inputs, Model, Task
from ..kernelbench.task import KernelBenchTask


class CapturedTask(KernelBenchTask):
    """Reference and candidate are each handed their own copy of the user's module."""

    def users_module(self, reference: Any) -> Model:
        return getattr(reference, "module", reference)

    def _case(self, shape: dict[str, Any]) -> Case:
        """A recording names which of its instances takes the call."""
        case = super()._case({key: value for key, value in shape.items() if key != "instance"})
        return replace(case, init={"instance": shape["instance"]}) if "instance" in shape else case

    def _construct(self, constructor: Callable[..., Any], case: Case, device: torch.device) -> Any:
        module = self.module.CAPTURE.module(device, **case.init)
        if constructor is not self.module.Model and not _takes_module(constructor, module):
            raise InvalidCandidate(
                f"`{self.settings.candidate_class}` must take one argument: the captured module, with its weights. "
                "Derive it from `Model`, which keeps that module as `self.module`.",
                "wrong_constructor",
            )
        model = constructor(module)
        if isinstance(model, torch.nn.Module):
            model.training = getattr(module, "training", False)
        return model

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        with self._secret_seeds(case, device), device:
            if hasattr(self.module, "get_call"):
                args, kwargs = self.module.get_call(**case.inputs)
            else:
                args, kwargs = self.module.get_inputs(**case.inputs), self.module.get_keyword_inputs(**case.inputs)
        return self._placed(Inputs(tuple(args), kwargs), device)

    def make_many_inputs(self, case: Case, device: torch.device, count: int) -> list[Inputs]:
        """KernelBench's quicker way knows no keyword arguments."""
        return Task.make_many_inputs(self, case, device, count)


def _takes_module(constructor: Callable[..., Any], module: Any) -> bool:
    if isinstance(constructor, type) and constructor.__init__ in (type(module).__init__, torch.nn.Module.__init__):
        return False
    try:
        inspect.signature(constructor).bind(module)
    except TypeError:
        return False
    return True
