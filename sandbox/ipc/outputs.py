"""What a call gave, on its way back to the judge: tensors in the arena, and JSON that describes them."""

from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...problems.tensors.effects import KEPT
from ...runtime.tensors.kinds import DTYPES, as_bits, dense_parts, dtype_name, from_parts, is_narrow_float, sparse_form
from ...runtime.tensors.memory import span
from ...runtime.tensors.tree import attributes, text_of
from .arena import GAP, Arena, Region


class UnsupportedValue(TypeError):
    """It cannot pass between processes."""


class Opaque(str):
    """Stands for a value that is compared by its text, such as a class or a device."""

    def __repr__(self) -> str:
        return str(self)


class OutputLayout:
    """Gives each tensor of a value a place of its own from `start` on."""

    def __init__(self, value: Any, start: int) -> None:
        self.end = start
        self._placed: list[tuple[int, list[int], torch.Tensor]] = []
        self._described: dict[int, Any] = {}
        self.encoded = self._encode(value, ())

    def write(self, arena: Arena) -> None:
        for start, stride, tensor in self._placed:
            place = arena.view(start, tensor.dtype, [*tensor.shape], stride)
            if is_narrow_float(tensor.dtype):
                place, tensor = as_bits(place), as_bits(tensor)
            place.copy_(tensor.detach())

    def _encode(self, value: Any, within: tuple[int, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._described:
                self._described[id(value)] = self._tensor(value)
            return self._described[id(value)]
        value = value.item() if isinstance(value, np.number | np.bool_) else value
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in within:
            return []
        within = (*within, id(value))
        if isinstance(value, Mapping):
            keys = [key if type(key) in (str, int) else {"text": repr(key)} for key in value]
            return {"dict": [[key, self._encode(x, within)] for key, x in zip(keys, value.values(), strict=True)]}
        if isinstance(value, tuple | list | deque):
            items = [self._encode(item, within) for item in value]
            return {"tuple": items} if isinstance(value, tuple) else items
        if held := attributes(value):
            return {"object": [[name, self._encode(item, within)] for name, item in held.items()]}
        if value is KEPT:
            return {"kept": None}
        return {"dtype": dtype_name(value)} if isinstance(value, torch.dtype) else {"text": text_of(value)}

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_mkldnn:
            raise UnsupportedValue(f"{type(tensor).__name__} is not a plain dense or sparse tensor")
        return {
            "tensor": [*map(self._place, dense_parts(tensor))],
            "sparse": sparse_form(tensor),
            "host": tensor.is_cpu,
        }

    def _place(self, part: torch.Tensor) -> list[Any]:
        stride = [*part.stride()]
        if span(part) != part.numel() or 0 in stride:
            stride = [part.shape[axis + 1 :].numel() for axis in range(part.ndim)]
        self._placed.append((self.end, stride, part))
        self.end += -(-part.nbytes // GAP) * GAP + GAP
        return [self._placed[-1][0], dtype_name(part.dtype), [*part.shape], stride]


def write_stacked(outputs: list[Any], arena: Arena, start: int, end: int) -> Any | None:
    """Many outputs as one, with a first dimension for the calls. None unless each is a tensor, or a few, alike."""
    single = type(outputs[0]) is torch.Tensor
    if not single and type(outputs[0]) not in (tuple, list):
        return None
    described = []
    try:
        for column in [outputs] if single else zip(*outputs, strict=True):
            first = column[0]
            is_plain = type(first) is torch.Tensor and first.layout == torch.strided and first.device == arena.device
            if not is_plain or span(first) != first.numel() or 0 in first.stride() or is_narrow_float(first.dtype):
                return None
            size, shape, stride = first.numel(), [len(column), *first.shape], [first.numel(), *first.stride()]
            if start + len(column) * first.nbytes > end or not size:
                return None
            # Each in the order of its memory, which for all but a contiguous tensor is another than that of its shape.
            order = sorted(range(first.ndim), key=lambda axis: -stride[axis + 1])
            rows = list(column) if first.is_contiguous() else [tensor.permute(order) for tensor in column]
            place = arena.view(start, first.dtype, [len(column) * size], [1])
            torch.stack(rows, out=place.view(len(column), *rows[0].shape))
            described.append(
                {"tensor": [[start, dtype_name(first.dtype), shape, stride]], "sparse": None, "host": False}
            )
            start += -(-place.nbytes // GAP) * GAP
    except (RuntimeError, TypeError, ValueError):
        return None
    return described[0] if single else {"tuple": described}


def decode_output(node: Any, arena: Region) -> Any:
    """Trusts nothing. An object comes back as its attributes, and a tensor that did not fit has no values."""
    match node:
        case {"tensor": list(places), "sparse": sparse, "host": bool(host)}:
            parts = [arena.view(int(at), DTYPES[name], [*shape], [*stride]) for at, name, shape, stride in places]
            parts = [part.cpu() if host and not part.is_meta else part for part in parts]
            return from_parts(parts, sparse, check=True)
        case {"tuple": list(items)}:
            return tuple(decode_output(item, arena) for item in items)
        case {"dict": list(items)}:
            return {decode_output(key, arena): decode_output(item, arena) for key, item in items}
        case {"object": list(items)}:
            return SimpleNamespace(**{name: decode_output(item, arena) for name, item in items})
        case {"dtype": str(name)}:
            return DTYPES[name]
        case {"text": str(text)}:
            return Opaque(text)
        case {"kept": None}:
            return KEPT
        case list():
            return [decode_output(item, arena) for item in node]
        case dict():
            raise ValueError("not an encoded value")
    return node
