"""GPU memory that can be handed to another process as a file descriptor, through the driver's `cuMem` calls."""

import ctypes
import struct
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache

import torch

GRANULARITY = 2 * 2**20
_PINNED = _POSIX_DESCRIPTOR = _ON_DEVICE = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *args: object) -> None:
    if (status := getattr(_driver(), name)(*args)) == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU has no room for the inputs and outputs")
    if status:
        raise RuntimeError(f"{name} failed with CUDA error {status}")


class CudaMapping:
    def __init__(self, size: int, descriptor: int | None) -> None:
        torch.cuda.synchronize()
        self._size = c_size_t(size)
        handle, address, exported, no_flags = c_uint64(), c_uint64(), c_int(), c_uint64(0)
        if descriptor is None:
            properties = struct.pack("iiiiPQ", _PINNED, _POSIX_DESCRIPTOR, _ON_DEVICE, 0, 0, 0)
            call_driver("cuMemCreate", byref(handle), self._size, properties, no_flags)
            call_driver("cuMemExportToShareableHandle", byref(exported), handle, _POSIX_DESCRIPTOR, no_flags)
        else:
            call_driver("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _POSIX_DESCRIPTOR)
        call_driver("cuMemAddressReserve", byref(address), self._size, c_size_t(0), c_uint64(0), no_flags)
        call_driver("cuMemMap", address, self._size, c_size_t(0), handle, no_flags)
        call_driver("cuMemSetAccess", address, self._size, struct.pack("iii", _ON_DEVICE, 0, _READ_WRITE), c_size_t(1))
        call_driver("cuMemRelease", handle)
        self.descriptor = exported.value if descriptor is None else descriptor
        self.address = address.value

    def close(self) -> None:
        torch.cuda.synchronize()
        call_driver("cuMemUnmap", c_uint64(self.address), self._size)
        call_driver("cuMemAddressFree", c_uint64(self.address), self._size)
