"""Applies a package's manifest to a model. A package's `__init__.py` offers these methods as its functions."""

import weakref
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .compile_cache import load_compile_cache
from .compiled import CompiledForward
from .drop_in import DropIn, DropInBetweenGraphs, DropInForSteps
from .generation import OwnGenerate
from .graphs import CALLS_UNTIL_REPLAY, GraphedForward
from .guards.hooks import foreign_code_in
from .guards.matching import Refusal, match_entry, warn_once
from .guards.modules import code_digest, modules_of
from .loading import Kernel, open_kernel, placed, read_manifest
from .loss_head import LossHead
from .manifest import EntryManifest, PlanManifest
from .planned import Parts, PlannedForward
from .prompts import GraphedPrompts
from .stand_in import is_stand_in, stand_ins_of
from .warm_up import make_call

_MODES_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class KernelUsage(NamedTuple):
    kernel_calls: int
    """With those that compiled code or a CUDA graph answered."""
    reference_calls: dict[str, int]
    """By cause. A call that `torch.compile` traced through the reference counts once, however often it runs."""


class Package:
    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder, read_manifest(folder)
        self.kernels = {each["name"]: open_kernel(folder, each["name"]) for each in self._manifest["kernels"]}
        self._accelerated: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._is_built = self._has_compile_cache = False

    def accelerate(
        self, model: Any = None, *, any_shape: bool = False, frozen_weights: bool = False, cuda_graphs: bool = True
    ) -> Any:
        """Make `model` run the kernels, and return it. Its classes, weights and `state_dict` stay as they are.

        With no `model`, a new reference is made. A function is returned wrapped, since it cannot be changed.
        `any_shape` also lets kernels run on sizes that were not verified. `frozen_weights` promises that no weight
        will change. `cuda_graphs=False` leaves out the graphs, if the package has any.
        """
        options = {"any_shape": any_shape, "frozen_weights": frozen_weights}
        if (plan := self._manifest["plan"]) is None:
            return _accelerate_with(next(iter(self.kernels.values())), self.restore(model), **options)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"accelerate takes your model, an nn.Module, and not {type(model).__name__}.")
        chosen = {module: kernel for module in self.restore(model).modules() if (kernel := self._kernel_for(module))}
        for module, kernel in chosen.items():
            _drop_in_for(plan, kernel)(module, kernel, **options).install()
        if self.kernels and not chosen:
            classes = ", ".join(str(each.manifest["target_class"]) for each in self.kernels.values())
            warn_once(Refusal("the model has no module that a kernel is for", classes))
        self._apply(plan if cuda_graphs else _without_graphs(plan), model)
        self._accelerated.add(model)
        if self._is_built:
            self._warm_up(plan, model)
        return model

    def build(self) -> None:
        """Build every kernel now, and compile and capture for each model, so that no request has to wait for that.

        It may come before or after `accelerate`. The models are called on made-up inputs of the verified sizes.
        """
        for kernel in self.kernels.values():
            kernel.module()
        self._is_built = True
        if plan := self._manifest["plan"]:
            for model in [*self._accelerated]:
                self._warm_up(plan, model)

    def usage(self, model: Any) -> KernelUsage:
        """Who served the calls of this module or function, and of all accelerated modules inside it."""
        found = self._stand_ins(model)
        replays = 0 if any(hasattr(each, "mode") for each in found) else self.graph_replays(model)
        served, causes = _usage_of([each for each in found if hasattr(each, "reference_calls")])
        return KernelUsage(served + replays, causes)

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
        self._accelerated.discard(model)
        return model

    def serve_bound(self, name: str, module: torch.nn.Module, *args: Any) -> Any:
        """For a `forward` that Hugging Face's `kernels` has bound to the caller's module."""
        own = next((each for each in stand_ins_of(module) if getattr(each, "kernel", None) is self.kernels[name]), None)
        return (own or DropIn(module, self.kernels[name]).install(as_forward=False))(*args)

    def _apply(self, plan: PlanManifest, model: torch.nn.Module) -> None:
        """From the inside out: compiled code, graphs around that, and the guards of both."""
        if plan["compile_cache"] and not self._has_compile_cache:
            load_compile_cache(plan["compile_cache"])
            self._has_compile_cache = True
        entries = _entries_in(plan, model)
        if plan["compile_mode"] and not entries:
            classes = ", ".join(each["class_name"] for each in plan["entries"])
            warn_once(Refusal("the model has no module that the package is for", classes))
        for module, entry in (entries or {model: None}).items():
            head, body = _head_and_body(module, entry) if entry and plan["loss_head"] else (None, module)
            mode = entry and plan["compile_mode"]
            compiled = CompiledForward(body, self._folder, mode, saves_memory=bool(head)).install() if mode else None
            graphs = GraphedForward(module, self._folder).install() if plan["cuda_graphs"] else None
            prompts = GraphedPrompts.beside(graphs) if graphs and entry and plan["fixed_caches"] else None
            loss_head = head and LossHead(head, self._folder).install()
            parts = Parts(compiled, loss_head, prompts, plan["fixed_caches"], plan["channels_last"])
            if entry and any(parts):
                planned = PlannedForward(module, self._folder, entry, parts, graphs).install()
                if plan["fixed_caches"] and entry["generate_loop"]:
                    OwnGenerate(module, self._folder, entry["generate_loop"], planned).install()

    def _warm_up(self, plan: PlanManifest, model: torch.nn.Module) -> None:
        """Only a module as it was verified, whose calls were seen to leave no trace in it."""
        has_graphs = plan["cuda_graphs"] or plan["compile_mode"] in _MODES_WITHOUT_GRAPHS
        for module, entry in _entries_in(plan, model).items():
            if foreign_code_in(module, vars(module).get("forward")) or match_entry(entry, module):
                continue
            device = next((x.device for x in (*module.parameters(), *module.buffers())), torch.get_default_device())
            for call in entry["warm_up"]:
                with suppress(KeyError, AttributeError):  # It names a class of the workload's own.
                    for _ in range(CALLS_UNTIL_REPLAY if has_graphs and device.type == "cuda" else 1):
                        make_call(module.forward, call, device)

    def _kernel_for(self, module: torch.nn.Module) -> Kernel | None:
        """By its code. A module that has only the name gets a drop-in too, which says why it serves no call."""
        named = [x for x in self.kernels.values() if x.manifest["target_class"] == type(module).__name__]
        code = code_digest(module) if named else None
        exact = [x for x in named if any(each["code"] == code for each in x.manifest["modules"])]
        return next(iter(exact or named * (not isinstance(module, torch.nn.Sequential))), None)

    def _stand_ins(self, model: Any) -> list[Any]:
        found = [model, *(each for module in modules_of(model).values() for each in stand_ins_of(module))]
        return [each for each in found if is_stand_in(each) and each.package == self._folder]

    def _drop_ins(self, model: Any) -> list[DropIn]:
        return [each for each in self._stand_ins(model) if hasattr(each, "kernel")]


def _accelerate_with(kernel: Kernel, model: Any, **options: bool) -> Any:
    """One kernel, for the module or function that it was written for."""
    if model is None:
        guard = kernel.manifest["guards"][0]
        model = placed(kernel.new_reference(guard["init"]), kernel.manifest["device"], guard["precision"])
    drop_in = DropIn(model, kernel, **options)
    return drop_in.install().model if isinstance(model, torch.nn.Module) else drop_in


def _drop_in_for(plan: PlanManifest, kernel: Kernel) -> type[DropIn]:
    if not (plan["compile_mode"] and kernel.manifest["takes_objects"]):
        return DropIn
    return DropInForSteps if plan["fixed_caches"] else DropInBetweenGraphs


def _entries_in(plan: PlanManifest, model: torch.nn.Module) -> dict[torch.nn.Module, EntryManifest]:
    """By their classes and the ends of their paths, since the user may have wrapped the model."""
    found = {}
    for entry in plan["entries"]:
        paths = ((path, x) for path, x in model.named_modules() if type(x).__name__ == entry["class_name"])
        if (module := next((x for path, x in paths if path.endswith(entry["path"])), None)) is not None:
            found[module] = entry
    return found


def _head_and_body(module: torch.nn.Module, entry: EntryManifest) -> tuple[torch.nn.Module | None, torch.nn.Module]:
    """With a loss head, only the body is compiled: logits that a graph returns are always computed."""
    paths, inside = entry["loss_head"], modules_of(module)
    if paths and {*paths.values()} <= inside.keys():
        return inside[paths["head"]], inside[paths["body"]]
    return None, module


def _without_graphs(plan: PlanManifest) -> PlanManifest:
    mode = _MODES_WITHOUT_GRAPHS.get(plan["compile_mode"] or "", plan["compile_mode"])
    return plan | {"cuda_graphs": False, "fixed_caches": False, "compile_mode": mode}  # pyright: ignore


def _usage_of(stand_ins: list[Any]) -> KernelUsage:
    causes = sum((each.reference_calls for each in stand_ins), Counter[str]())
    return KernelUsage(sum(each.kernel_calls for each in stand_ins), dict(causes))
