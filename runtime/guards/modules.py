"""Describes a module by all that its result can depend on, but for the values of its weights."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch

from ..manifest import ModuleDescription
from ..stand_in import OWN_ATTRIBUTES
from ..tensors.tree import attributes, leaves
from ..transformers_adapter import HOOKS_MARK
from .calls import layout_of, leaf_form, tensor_form
from .code import ReachableCode, is_constant, reachable_code
from .hooks import hooks_of, is_reparametrization

NOT_SETTINGS = {*vars(torch.nn.Module()), "_compiled_call_impl", "forward", "generate", HOOKS_MARK, *OWN_ATTRIBUTES}
_MOST_FACTS = 200
"""A description is stored in each verdict, so a larger one is shortened to a digest for each child."""


def modules_of(model: Any) -> dict[str, torch.nn.Module]:
    return dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}


def code_of(module: torch.nn.Module) -> ReachableCode:
    helpers = {type(x): None for name, x in vars(module).items() if name not in NOT_SETTINGS and _is_object(x)}
    return reachable_code(type(module), tuple(helpers))


def codes_of(module: torch.nn.Module) -> list[ReachableCode]:
    """With that of the functions that it holds, such as an activation."""
    held = (x for name, x in vars(module).items() if name not in NOT_SETTINGS and isinstance(x, FunctionType))
    return [code_of(module), *map(reachable_code, held)]


def code_digest(model: Any) -> str:
    if not isinstance(model, torch.nn.Module):
        return _function_text(model)
    return _digest([(path, type(x).__name__, code_of(x).digest) for path, x in model.named_modules()])


def describe_module(model: Any, left_out: Sequence[str] = ()) -> ModuleDescription:
    """`left_out` are attributes, such as one that only numbers the instances. A function is described by its code."""
    facts = facts_of(model, left_out)
    return {
        "code": code_digest(model),
        "facts": facts if len(facts) <= _MOST_FACTS else _by_child(facts),
        "training": "".join(str(int(module.training)) for module in modules_of(model).values()),
        "trainable": trainable_of(model),
    }


def trainable_of(model: Any) -> str:
    return trainable_among(model.parameters() if isinstance(model, torch.nn.Module) else ())


def trainable_among(parameters: Iterable[torch.Tensor]) -> str:
    """A 0 or 1 for each."""
    return "".join(["01"[each.requires_grad] for each in parameters])


def facts_of(model: Any, left_out: Sequence[str] = ()) -> dict[str, str]:
    if not isinstance(model, torch.nn.Module):
        return {"forward": _function_text(model)}
    kept = ((x, y) for x, y in settings_in(model).items() if x not in left_out and x.partition("[")[0] not in left_out)
    facts = {name: _setting_text(value) for name, value in kept}
    for path, module in model.named_modules():
        hooks = [type(hook).__name__ for hook in hooks_of(module) if is_reparametrization(hook)]
        own = {"forward": " with ".join([f"that of {type(module).__name__} {code_of(module).digest}", *hooks])}
        for name, weight in (module._parameters | module._buffers).items():
            own[name] = "None" if weight is None else _weight_text(weight)
        facts |= {f"{path}.{name}".lstrip("."): text for name, text in own.items()}
    return facts


def settings_in(model: torch.nn.Module) -> dict[str, Any]:
    """What it and the modules inside it hold beside weights, and what their code reads from a config."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in _own_settings(module)
    }


def _own_settings(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    read = code_of(module).names
    for name, value in vars(module).items():
        # Libraries leave private marks on modules. One that the code never names cannot matter.
        if name in NOT_SETTINGS or (name[0] == "_" and name not in read):
            continue
        if not _is_object(value):
            yield from [(name, value)] if is_constant(value) else leaves(value, name)
            continue
        for inner in sorted(read):
            with suppress(Exception):  # A property can raise anything.
                found = getattr(value, inner)
                if inner[:2] != "__" and is_constant(tuple(found) if isinstance(found, list) else found):
                    yield f"{name}.{inner}", found


def _is_object(value: Any) -> bool:
    return not isinstance(value, dict | tuple | list) and bool(attributes(value))


def _setting_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return _function_text(value) if callable(value) else leaf_form(value)


def _weight_text(weight: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(weight):
        return "not initialised"
    # On the CPU a checkpoint's weights are often mapped from their file, at any offset.
    return f"{tensor_form(weight)} of the shape {list(weight.shape)}{layout_of(weight, alignment=weight.is_cuda)}"


def _function_text(function: Any) -> str:
    if isinstance(function, functools.partial):
        bound = [_setting_text(x) for _, x in leaves([function.args, function.keywords], "")]
        return f"{_function_text(function.func)} with {bound}"
    plain = getattr(function, "__func__", function)
    if not hasattr(plain, "__name__"):  # An object that is called.
        return f"{type(plain).__name__} {reachable_code(type(plain).__call__, (type(plain),)).digest}"
    return f"{plain.__name__} {reachable_code(plain).digest}"


def _by_child(facts: dict[str, str]) -> dict[str, str]:
    children: dict[str, list[tuple[str, str]]] = {}
    for name, text in sorted(facts.items()):
        children.setdefault(name.partition(".")[0], []).append((name, text))
    return {name: f"described by {_digest(held)}" for name, held in children.items()}


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]
