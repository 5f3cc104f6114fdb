"""The one buffer that a judge shares with its runners.

It is an allocation of its own. torch's CUDA IPC would expose a whole allocator segment, which may hold answers.
"""

import ctypes
import mmap
import os

import torch

from ..isolation import libc
from .cuda_memory import GRANULARITY, CudaMapping

POISON = 0xFF
"""As a float of any width, NaN."""
GAP = 4096
"""Bytes left between tensors, so that a read or write just past one shows."""


class Region:
    """Memory in which tensors can be laid out. Views of it do not keep it alive."""

    def __init__(self, address: int, first: int, size: int, device: torch.device, owner: object = None) -> None:
        self._address, self._first, self.size, self.device, self._owner = address, first, size, device, owner

    def view(self, start: int, dtype: torch.dtype, shape: list[int], stride: list[int]) -> torch.Tensor:
        """A tensor in this memory, with a storage of its own like a new tensor's.

        One that does not fit has no values.
        """
        if len(shape) != len(stride) or min([start - self._first, *shape, *stride]) < 0 or start % dtype.itemsize:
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


class Arena(Region):
    def __init__(self, size: int, device: torch.device, descriptor: int | None = None) -> None:
        """Creates the buffer, or maps the one that `descriptor` names."""
        super().__init__(0, 0, -(-size // GRANULARITY) * GRANULARITY, device)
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
        """Unmaps the buffer. No view of it may still be in use."""
        self._mapping.close()
        os.close(self.descriptor)

    def snapshot(self, start: int, end: int, into: torch.Tensor | None = None) -> Region:
        """A copy of that part, in which everything lies where it does here."""
        copy = self.raw(start, end).clone() if into is None else into.copy_(self.raw(start, end))
        return Region(copy.data_ptr() - start, start, end, self.device, copy)
