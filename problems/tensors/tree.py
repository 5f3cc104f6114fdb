"""Nested values: tensors and plain values inside tuples, lists, dicts and objects such as a KV cache."""

import copy
import copyreg
import dataclasses
import enum
import hashlib
import logging
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from ..task import Inputs
from .kinds import dense_parts, dtype_name
from .memory import Conversion, copies_of

_MODULE_INTERNALS = {"_modules", "_parameters", "_buffers", "_flat_weights"}
_NOT_DATA = (torch.Tensor, int, float, str, type, ModuleType, enum.Enum, logging.Logger)


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds. Empty for code, and for anything else that is not looked into."""
    is_code = callable(value) and not (isinstance(value, torch.nn.Module) or dataclasses.is_dataclass(value))
    if is_code or isinstance(value, _NOT_DATA):
        return {}
    slots = copyreg._slotnames(type(value))  # pyright: ignore
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | dict(getattr(value, "__dict__", {}))


def leaves(value: Any, path: str, _within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `output[0]['mean']` or `input[3].keys`."""
    if isinstance(value, torch.Tensor):
        children = None
    elif isinstance(value, Mapping):
        children = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list | deque):
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    else:
        children = [(f".{name}", item) for name, item in attributes(value).items()] or None
    if children is None:
        yield path, value
    elif id(value) not in _within:
        for step, item in children:
            yield from leaves(item, path + step, (*_within, id(value)))


def tensors(value: Any, path: str = "") -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(value, path) if isinstance(leaf, torch.Tensor)}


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
            state |= leaves(value, f"{prefix}.{name}".lstrip("."), (id(model), id(module)))
    return {name: leaf for name, leaf in state.items() if isinstance(leaf, torch.Tensor | int | float | None)}


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, int | float | None) or not (held := tensors(value)):
        return value
    return copy.deepcopy(value, {id(tensor): change(tensor) for tensor in held.values()})


def clone_tensors(value: Any, convert: Conversion | None = None) -> Any:
    """A deep copy whose tensors have the same strides and offsets, and share memory as these do."""
    held = list({id(tensor): tensor for tensor in tensors(value).values()}.values())
    return copy.deepcopy(value, dict(zip(map(id, held), copies_of(held, convert), strict=True)))


def byte_count(value: Any) -> int:
    return sum(part.nbytes for tensor in tensors(value).values() for part in dense_parts(tensor))


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        layout = "" if value.layout == torch.strided else f"{str(value.layout).removeprefix('torch.')} "
        return f"{layout}{dtype_name(value.dtype)}{list(value.shape)}"
    return text_of(value)[:80]


def text_of(leaf: Any) -> str:
    """Equal in two processes where the leaves are."""
    if isinstance(leaf, torch.Generator):
        return f"a generator in state {hashlib.sha256(leaf.get_state().numpy().tobytes()).hexdigest()[:12]}"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))
