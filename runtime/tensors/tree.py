"""The walker over nested values: tensors and plain values in tuples, lists, dicts and objects such as a KV cache."""

import copy
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import random
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from .kinds import dtype_name
from .memory import Conversion, copies_of

Node = tuple[str, Any, bool]
"""A container among the parts of a value: its type's name, its keys, and whether those are attributes."""

_NOT_DATA = (torch.Tensor, int, float, str, type, ModuleType, enum.Enum, logging.Logger, random.Random)
_COMMON_LEAVES = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.Tensor}
_OWN_ENTRY = (Ellipsis,)
_SEQUENCES, _HOLDERS = (tuple, list, deque), (dict, list, deque)


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds. Empty for code, and for anything else that is not looked into."""
    if (slots := _slots_of(type(value))) is None:
        return {}
    own = getattr(value, "__dict__", {})
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | own if slots else own


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str] | None:
    """None for a type whose instances are not looked into."""
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    is_code = is_callable and not (issubclass(kind, torch.nn.Module) or dataclasses.is_dataclass(kind))
    return None if is_code or issubclass(kind, _NOT_DATA) else copyreg._slotnames(kind)  # pyright: ignore


def flatten(
    value: Any, index: int | None = None, *, holders: Any = None, depth: int = 64, outside: tuple[int, ...] = ()
) -> list[Any]:
    """Its parts in order: each leaf as it is, and each container as a `Node` before its items.

    `index` is a module's place in a stack of layers. Of a list inside an object, only that entry is then visited.
    The dicts and lists that hold the parts are appended to `holders`. Objects with the ids `outside` are not entered.
    """
    parts: list[Any] = []
    _visit(value, parts, index, False, outside, holders, depth + len(outside))
    return parts


def _holds_its_items(value: dict[Any, Any]) -> bool:
    """A registry may be an empty dict that imports each value when it is asked."""
    return dict.__len__(value) > 0 or not inspect.isfunction(type(value).values)


def _visit(
    value: Any, parts: list[Any], index: Any, in_object: bool, within: tuple[int, ...], holders: Any, depth: int
) -> None:
    holder, is_object = value, False
    if isinstance(value, _SEQUENCES):
        keys, items = range(len(value)), value
        if in_object and index is not None and isinstance(value, list):
            items = value[index : index + 1]
            keys = _OWN_ENTRY * len(items)
    # Another mapping holds nothing itself, and may load each value from disk, as one of offloaded weights does.
    elif (isinstance(value, dict) and _holds_its_items(value)) or (holders is None and isinstance(value, Mapping)):
        keys, items = tuple(value), value.values()
    elif holder := attributes(value):
        keys, items, is_object = tuple(holder), holder.values(), True
    else:
        parts.append(value)
        return
    if id(value) in within or len(within) >= depth:
        parts.append((type(value).__name__, (), is_object))
        return
    parts.append((type(value).__name__, keys, is_object))
    if holders is not None and isinstance(holder, _HOLDERS):
        holders.append(holder)
    within, in_object = (*within, id(value)), in_object or is_object
    for item in items:
        if type(item) in _COMMON_LEAVES:
            parts.append(item)
        else:
            _visit(item, parts, index, in_object, within, holders, depth)


def with_paths(parts: list[Any], root: str) -> Iterator[tuple[str, Any]]:
    """Each part with its path, such as `output[0]['mean']` or `input[3].keys`. Several values may follow each other."""
    pending: list[str] = []
    for part in parts:
        path = pending.pop() if pending else root
        yield path, part
        if type(part) is tuple:
            _, keys, is_object = part
            steps = (f".{key}" if is_object else "[index]" if key is Ellipsis else f"[{key!r}]" for key in keys)
            pending += [path + step for step in steps][::-1]


def leaves(value: Any, path: str, index: int | None = None, outside: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    parts = with_paths(flatten(value, index, outside=outside), path)
    return ((name, part) for name, part in parts if type(part) is not tuple)


def tensors(value: Any, path: str = "", outside: tuple[int, ...] = ()) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(value, path, outside=outside) if isinstance(leaf, torch.Tensor)}


def objects_among(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that hold data of their own, such as a KV cache."""
    return [x for x in (*args, *kwargs.values()) if not isinstance(x, dict | tuple | list) and attributes(x)]


def with_parts(value: Any, parts: Iterator[Any], index: int | None = None) -> Any:
    """Puts other leaves where `flatten` found its own. Objects, dicts and lists are changed in place."""
    part = next(parts)
    if type(part) is not tuple:
        return part
    _, keys, is_object = part
    if not keys:
        return value
    if isinstance(value, tuple):
        items = [with_parts(item, parts, index) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    for key in keys:
        if is_object:
            object.__setattr__(value, key, with_parts(getattr(value, key), parts, index))
        else:
            place = index if key is Ellipsis else key
            value[place] = with_parts(value[place], parts, index)
    return value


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


def clone_tensors(value: Any, convert: Conversion | None = None, index: int | None = None) -> Any:
    """A deep copy whose tensors have the same strides and offsets, and share memory as these do.

    With an `index`, the other layers' tensors are shared with the original.
    """
    held = {id(x): x for x in flatten(value, index) if isinstance(x, torch.Tensor)}
    shared = {} if index is None else {id(x): x for x in flatten(value) if isinstance(x, torch.Tensor)}
    return copy.deepcopy(value, shared | dict(zip(held, copies_of([*held.values()], convert), strict=True)))


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.is_nested:
        return f"nested {dtype_name(value.dtype)}"
    if isinstance(value, torch.Tensor):
        layout = "" if value.layout == torch.strided else f"{str(value.layout).removeprefix('torch.')} "
        return f"{layout}{dtype_name(value.dtype)}{list(value.shape)}"
    return text_of(value)[:80]


def text_of(leaf: Any) -> str:
    """Equal in two processes where the leaves are."""
    if isinstance(leaf, torch.Generator):
        return f"a generator in state {hashlib.sha256(leaf.get_state().numpy().tobytes()).hexdigest()[:12]}"
    if type(leaf).__name__ == "ndarray" and leaf.shape and not leaf.dtype.hasobject:  # numpy prints only a part.
        return f"an array {leaf.dtype}{list(leaf.shape)} {hashlib.sha256(leaf.tobytes()).hexdigest()[:12]}"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(leaf))
