"""The one buffer that a judge shares with its runners, and tensors laid out in it.

It is an allocation of its own. torch's CUDA IPC would expose a whole allocator segment, which may hold answers.
"""

import ctypes
import mmap
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...problems.tensors.tree import dtype_name, flat_span, span
from ..isolation import libc
from .cuda_memory import GRANULARITY, CudaMapping

POISON = 0xFF
"""As a float of any width, NaN."""
GAP = 4096
"""Bytes left between tensors, so that a read or write just past one shows."""


class Arena:
    def __init__(self, size: int, device: torch.device, descriptor: int | None = None) -> None:
        """Creates the buffer, or maps the one that `descriptor` names."""
        self.size = -(-size // GRANULARITY) * GRANULARITY
        self.device = device
        if device.type == "cuda":
            self._mapping = CudaMapping(self.size, descriptor)
            self.descriptor, self._address = self._mapping.descriptor, self._mapping.address
            return
        self.descriptor = libc.memory_file("arena") if descriptor is None else descriptor
        if descriptor is None:
            os.ftruncate(self.descriptor, self.size)
        self._mapping = mmap.mmap(self.descriptor, self.size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def close(self) -> None:
        """Every view of it must be out of use."""
        self._mapping.close()
        os.close(self.descriptor)

    def view(self, start: int, dtype: torch.dtype, shape: list[int], stride: list[int]) -> torch.Tensor:
        """With a storage of its own, as a freshly made tensor has. One that does not fit has no values."""
        if len(shape) != len(stride) or min([start, *shape, *stride]) < 0 or start % dtype.itemsize:
            raise ValueError("not a tensor's layout")
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=self.device)
        size = (1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))) * dtype.itemsize
        if start + size > self.size:
            return torch.empty(shape, dtype=dtype, device="meta")
        storage = torch._C._construct_storage_from_data_pointer(self._address + start, self.device, size)
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage, 0, shape, stride)  # pyright: ignore

    def raw(self, start: int, end: int) -> torch.Tensor:
        return self.view(start, torch.uint8, [end - start], [1])

    def decode(self, encoded: Any, *, copy: bool = False) -> Any:
        """The value that a `Layout` described."""
        decoded: dict[int, torch.Tensor] = {}

        def rebuild(node: Any) -> Any:
            match node:
                case {
                    "tensor": [int(start), str(name), list(shape), list(stride), bool(needs_grad)],
                    "host": bool(host),
                }:
                    if start not in decoded:
                        view = self.view(start, _DTYPES[name], shape, stride)
                        if not view.is_meta and (copy or (host and view.is_cuda)):
                            view = (
                                flat_span(view).to("cpu" if host else self.device, copy=True).as_strided(shape, stride)
                            )
                        decoded[start] = view.requires_grad_(needs_grad)
                    return decoded[start]
                case {"tuple": list(items)}:
                    return tuple(map(rebuild, items))
                case {"dict": list(items)}:
                    return {key: rebuild(item) for key, item in items}
                case {"dtype": str(name)}:
                    return _DTYPES[name]
                case list():
                    return [*map(rebuild, node)]
                case dict():
                    raise ValueError("not an encoded value")
            return node

        return rebuild(encoded)


_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class UnsupportedValue(TypeError):
    """Only tensors and plain values, in tuples, lists and dicts, pass between processes."""


class Layout:
    """Gives each tensor of a value a place from `start` on, and describes the value in JSON."""

    def __init__(self, value: Any, start: int) -> None:
        self.start = self.end = start
        self._placed: dict[int, tuple[int, torch.Tensor]] = {}
        self.encoded = self._encode(value)

    def copies(self, arena: Arena) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pairs of destination and source, each a flat run of memory."""
        return [
            (arena.view(start, tensor.dtype, [span(tensor)], [1]), flat_span(tensor))
            for start, tensor in self._placed.values()
        ]

    def gaps(self) -> list[tuple[int, int]]:
        ends = [start + span(tensor) * tensor.element_size() for start, tensor in self._placed.values()]
        return [(end, end + GAP) for end in ends]

    def _encode(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return self._place(value)
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return {"dict": [[key, self._encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple | list):
            items = [self._encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        kind = f"a {value.layout} tensor" if type(value) is torch.Tensor else type(value).__name__
        raise UnsupportedValue(f"{kind} is not a plain tensor, number or string, nor a tuple, list or dict of them")

    def _place(self, tensor: torch.Tensor) -> dict[str, Any]:
        if id(tensor) not in self._placed:
            self._placed[id(tensor)] = (self.end, tensor)
            self.end += -(-span(tensor) * tensor.element_size() // GAP) * GAP + GAP
        start = self._placed[id(tensor)][0]
        form = [start, dtype_name(tensor.dtype), [*tensor.shape], [*tensor.stride()], tensor.requires_grad]
        return {"tensor": form, "host": tensor.is_cpu}
