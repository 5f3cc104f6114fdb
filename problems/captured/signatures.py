"""What makes two calls, or two instances of a class, alike enough for one verdict to cover both."""

import functools
import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

Size = dict[str, Any]
"""One size of a kind of call: `low` and `high`, and in `sum_of` the other sizes that it always added up to."""

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_LEAVES = {*_PLAIN, torch.Tensor, torch.device}
"""A drop-in takes its arguments apart in every call, and most parts are these."""
_DEEPEST = 6


def is_object(value: Any) -> bool:
    """One that holds data, such as a KV cache."""
    return bool(getattr(value, "__dict__", None)) and not callable(value) and not isinstance(value, torch.Tensor)


def parts_of(value: Any, index: int | None, found: list[Any], depth: int = 0) -> list[Any]:
    """Appends its tensors and plain values, and for each container a tuple that says what kind it is.

    `index` is the instance's place in a stack of layers. Of a list in an object, only that entry concerns it.
    """
    if isinstance(value, dict):
        found.append(tuple(value))
        items, inside = value.values(), depth
    elif isinstance(value, tuple | list):
        items, inside = _own_entries(value, index, depth), depth
        found.append((len(items),))
    elif isinstance(value, torch.Tensor | int) or not is_object(value) or depth > _DEEPEST:
        found.append(value)
        return found
    else:
        found.append((type(value).__name__, *vars(value)))
        items, inside = vars(value).values(), depth + 1
    for item in items:
        found.append(item) if type(item) in _LEAVES else parts_of(item, index, found, inside)
    return found


def with_parts(value: Any, index: int | None, parts: Iterator[Any], depth: int = 0) -> Any:
    """Puts other parts where `parts_of` found its own. Objects, dicts and lists are changed in place."""
    part = next(parts)
    if not isinstance(part, tuple):
        return part
    if isinstance(value, tuple | list):
        items = [with_parts(item, index, parts, depth) for item in _own_entries(value, index, depth)]
        if isinstance(value, tuple):
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        start = index if index is not None and depth else 0
        value[start : start + len(items)] = items
        return value
    holder, inside = (value, depth) if isinstance(value, dict) else (vars(value), depth + 1)
    for key, item in holder.items():
        holder[key] = with_parts(item, index, parts, inside)
    return value


def _own_entries(items: Any, index: int | None, depth: int) -> Any:
    return items[index : index + 1] if depth and index is not None and isinstance(items, list) else items


def form_of(parts: list[Any]) -> str:
    """All of a call but its sizes."""
    return " ".join(map(_form, parts))


def _form(part: Any) -> str:
    if type(part) is int:
        return "int"
    if not isinstance(part, torch.Tensor):
        return repr(part) if isinstance(part, (*_PLAIN, tuple)) else getattr(part, "__name__", type(part).__name__)
    kind = f"{str(part.dtype).removeprefix('torch.')}:{part.dim()}"
    if part.layout != torch.strided:
        return f"{kind}:{part.layout}"
    order = sorted(range(part.dim()), key=lambda dim: -part.stride(dim))
    layout = "" if part.is_contiguous() else f":{order}" + ":gaps" * (not part.permute(order).is_contiguous())
    return kind + layout + ":unaligned" * bool(part.data_ptr() % 16) + ":conjugated" * part.is_conj()


def sizes_of(parts: list[Any]) -> list[int]:
    """Each dimension of each tensor, and each integer."""
    return [size for x in parts for size in (x.shape if isinstance(x, torch.Tensor) else [x] * (type(x) is int))]


def are_in_range(sizes: list[int], ranges: list[Size]) -> bool:
    return all(
        size == sum(sizes[other] for other in rule["sum_of"]) if rule["sum_of"] else rule["low"] <= size <= rule["high"]
        for size, rule in zip(sizes, ranges, strict=True)
    )


def settings_in(module: torch.nn.Module) -> dict[str, Any]:
    """The plain values that it and the modules inside it hold, and those that their code reads from a config."""
    found = {}
    for path, inner in module.named_modules():
        code = getattr(inspect.unwrap(type(inner).forward), "__code__", None)
        for name, value in vars(inner).items():
            if is_object(value):
                read = {f"{name}.{each}": getattr(value, each, ...) for each in getattr(code, "co_names", ())}
            else:
                read = {name: value} if name[0] != "_" else {}
            found |= {f"{path}.{key}".lstrip("."): item for key, item in read.items() if _is_setting(item)}
    return found


def _is_setting(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple | list) and all(map(_is_setting, value)))


def configuration_of(module: torch.nn.Module, index_names: list[str]) -> dict[str, str]:
    """Its code, the shapes of its weights, and its settings but for those that only number the instances."""
    found = {name: repr(value) for name, value in settings_in(module).items() if name not in index_names}
    for name, weight in (*module.named_parameters(), *module.named_buffers()):
        found[name] = f"{str(weight.dtype).removeprefix('torch.')}{list(weight.shape)}"
    for path, inner in module.named_modules():
        hooks = len(inner._forward_hooks) + len(inner._forward_pre_hooks) if path else 0
        found[f"{path}()"] = f"{type(inner).__name__} {_code_digest(type(inner))}" + " with hooks" * bool(hooks)
    return found


@functools.cache
def _code_digest(kind: type) -> str:
    """torch's own modules do the same in every version."""
    with suppress(OSError, TypeError):
        if not kind.__module__.startswith("torch."):
            return hashlib.sha256("".join(inspect.getsource(kind.forward).split()).encode()).hexdigest()[:12]
    return ""
