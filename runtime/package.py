"""Applies a package's manifest to a model. A package's `__init__.py` offers these methods as its functions."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .drop_in import DropIn
from .graphs import GraphedForward
from .guards.matching import Refusal, warn_once
from .guards.modules import code_digest, modules_of
from .loading import Kernel, open_kernel, placed, read_manifest
from .stand_in import stand_ins_of


class KernelUsage(NamedTuple):
    kernel_calls: int
    reference_calls: dict[str, int]
    """By cause. A call that `torch.compile` traced through the reference counts once, however often it runs."""


class Package:
    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, read_manifest(folder)
        self.kernels = {each["name"]: open_kernel(folder, each["name"]) for each in self._manifest["kernels"]}

    def accelerate(
        self, model: Any = None, *, any_shape: bool = False, frozen_weights: bool = False, cuda_graphs: bool = True
    ) -> Any:
        """Make `model` run the kernels, and return it. Its classes, weights and `state_dict` stay as they are.

        With no `model`, a new reference is made. A function is returned wrapped, since it cannot be changed.
        `any_shape` also lets kernels run on sizes that were not verified. `frozen_weights` promises that no weight
        will change. `cuda_graphs=False` leaves out the graphs, if the package has any.
        """
        options = {"any_shape": any_shape, "frozen_weights": frozen_weights}
        if not self._manifest["whole_model"]:
            return _accelerate_with(next(iter(self.kernels.values())), self.restore(model), **options)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"accelerate takes your model, an nn.Module, and not {type(model).__name__}.")
        chosen = {module: kernel for module in self.restore(model).modules() if (kernel := self._kernel_for(module))}
        for module, kernel in chosen.items():
            _accelerate_with(kernel, module, **options)
        if self.kernels and not chosen:
            classes = ", ".join(str(each.manifest["target_class"]) for each in self.kernels.values())
            warn_once(Refusal("the model has no module that a kernel is for", classes))
        if cuda_graphs and self._manifest["cuda_graphs"]:
            GraphedForward(model, self._folder).install()
        return model

    def build(self) -> None:
        """Build and load every kernel now, so that no call has to wait for that."""
        for kernel in self.kernels.values():
            kernel.module()

    def usage(self, model: Any) -> KernelUsage:
        """Who served the calls of this module or function, and of all accelerated modules inside it."""
        return _usage_of(self._drop_ins(model))

    def usage_by_target(self, model: Any) -> dict[str, KernelUsage]:
        """Calls that a CUDA graph replays are not counted again."""
        found = self._drop_ins(model)
        return {name: _usage_of([x for x in found if x.kernel.manifest["name"] == name]) for name in self.kernels}

    def graph_replays(self, model: Any) -> int:
        return sum(getattr(each, "replays", 0) for each in self._stand_ins(model))

    def restore(self, model: Any) -> Any:
        """Undo `accelerate`, for this module and all inside it, and return it. For a function, return the original."""
        if not isinstance(model, torch.nn.Module):
            return model.model if isinstance(model, DropIn) else model
        for each in self._stand_ins(model):
            each.remove()
        return model

    def serve_bound(self, name: str, module: torch.nn.Module, *args: Any) -> Any:
        """For a `forward` that Hugging Face's `kernels` has bound to the caller's module."""
        own = next((each for each in stand_ins_of(module) if getattr(each, "kernel", None) is self.kernels[name]), None)
        return (own or DropIn(module, self.kernels[name]).install(as_forward=False))(*args)

    def _kernel_for(self, module: torch.nn.Module) -> Kernel | None:
        """By its code. A module that has only the name gets a drop-in too, which says why it serves no call."""
        named = [x for x in self.kernels.values() if x.manifest["target_class"] == type(module).__name__]
        code = code_digest(module) if named else None
        exact = [x for x in named if any(each["code"] == code for each in x.manifest["modules"])]
        return next(iter(exact or named * (not isinstance(module, torch.nn.Sequential))), None)

    def _stand_ins(self, model: Any) -> list[Any]:
        found = [model, *(each for module in modules_of(model).values() for each in stand_ins_of(module))]
        return [each for each in found if getattr(type(each), "is_stand_in", False) and each.package == self._folder]

    def _drop_ins(self, model: Any) -> list[DropIn]:
        return [each for each in self._stand_ins(model) if hasattr(each, "kernel")]


def _accelerate_with(kernel: Kernel, model: Any, **options: bool) -> Any:
    """One kernel, for the module or function that it was written for."""
    if model is None:
        guard = kernel.manifest["guards"][0]
        model = placed(kernel.new_reference(guard["init"]), kernel.manifest["device"], guard["precision"])
    drop_in = DropIn(model, kernel, **options)
    return drop_in.install().model if isinstance(model, torch.nn.Module) else drop_in


def _usage_of(drop_ins: list[DropIn]) -> KernelUsage:
    causes = sum((each.reference_calls for each in drop_ins), Counter[str]())
    return KernelUsage(sum(each.kernel_calls for each in drop_ins), dict(causes))
