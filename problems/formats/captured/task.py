"""A folder written by `capture`: KernelBench's format, with saved weights and keyword arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelloop.errors import InvalidCandidate

from ...spec import ProblemSettings
from ...task import Case, Inputs, Model
from ..kernelbench.task import KernelBenchTask
from ..portable import from_portable, to_portable


class CapturedTask(KernelBenchTask):
    """Reference and candidate are each handed their own copy of the user's module."""

    def __init__(self, path: Path, settings: ProblemSettings) -> None:
        super().__init__(path, settings)
        self._has_objects: bool = self.module.CAPTURE.has_objects

    def _construct(self, constructor: Callable[..., Any], case: Case, device: torch.device) -> Any:
        module = self.module.CAPTURE.module(device)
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

    def _build(self, constructor: Callable[..., Any], case: Case, device: torch.device) -> Model:
        model = super()._build(constructor, case, device)
        return _WithObjects(model) if self._has_objects else model

    def make_inputs(self, case: Case, device: torch.device) -> Inputs:
        with device:
            args, kwargs = self.module.get_inputs(**case.inputs), self.module.get_keyword_inputs(**case.inputs)
        inputs = Inputs(tuple(map(to_portable, args)), {name: to_portable(value) for name, value in kwargs.items()})
        return self._placed(inputs, device)


class _WithObjects(torch.nn.Module):
    """For a module that takes or returns more than tensors and plain values."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        keywords = {name: from_portable(value) for name, value in kwargs.items()}
        return _as_plain(self.model(*map(from_portable, args), **keywords))


def _as_plain(output: Any) -> Any:
    """An object is compared by its attributes."""
    if isinstance(output, Mapping):
        return {str(key): _as_plain(item) for key, item in output.items()}
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(map(_as_plain, output))
    if output is None or isinstance(output, torch.Tensor | bool | int | float | str):
        return output
    if dataclasses.is_dataclass(output):
        return {field.name: _as_plain(getattr(output, field.name)) for field in dataclasses.fields(output)}
    attributes = getattr(output, "__dict__", None)
    return _as_plain(attributes) if attributes and not callable(output) else repr(output).split(" at 0x")[0]


def _takes_module(constructor: Callable[..., Any], module: Any) -> bool:
    if isinstance(constructor, type) and constructor.__init__ in (type(module).__init__, torch.nn.Module.__init__):
        return False
    try:
        inspect.signature(constructor).bind(module)
    except TypeError:
        return False
    return True
