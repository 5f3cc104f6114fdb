"""Finds Python that other code has put into a model: hooks, and a `forward` set on an instance.

A kernel or a CUDA graph would skip it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from ..stand_in import beneath_stand_ins
from ..transformers_adapter import collected_by, is_output_hook

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def global_hook_tables() -> list[dict[Any, Any]]:
    return [getattr(torch_module, f"_global{name}") for name in HOOK_TABLES]


def hooks_of(module: torch.nn.Module) -> Iterator[Any]:
    return (hook for name in HOOK_TABLES for hook in vars(module)[name].values())


def is_reparametrization(hook: Any) -> bool:
    """As `weight_norm` adds. It is part of what the module computes, and so of what is verified."""
    return type(hook).__module__.startswith("torch.nn.utils.")


def is_foreign(forward: Any, module: torch.nn.Module) -> bool:
    """Whether other code has put this in the place of the class's `forward`."""
    found = beneath_stand_ins(forward)
    # Libraries that unwrap a module leave its own bound method behind.
    is_own = getattr(found, "__func__", None) is type(module).forward and found.__self__ is module
    return found is not None and not is_own


def foreign_code_in(model: Any, forward: Any) -> str | None:
    """The first piece, in words. `forward` is what a stand-in replaced. The model's own hooks run around it."""
    if not isinstance(model, torch.nn.Module):
        return None
    if any(global_hook_tables()):
        return "a global module hook is registered"
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            return f"{path or 'the model'} is TorchScript"
        if is_foreign(vars(module).get("forward") if path else forward, module):
            return f"the forward of {path or type(model).__name__} was replaced"
        if path and not all(is_output_hook(hook) or is_reparametrization(hook) for hook in hooks_of(module)):
            return f"{path} has a hook"
    return None


def outputs_collected_in(model: Any) -> set[str | None]:
    """What transformers' hooks inside it collect, in a call that asks for that."""
    inner = [*model.modules()][1:] if isinstance(model, torch.nn.Module) else []
    return {collected_by(hook) for module in inner for hook in hooks_of(module) if is_output_hook(hook)}
