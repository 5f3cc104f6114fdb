"""A few words of host memory that a judge, a runner and that runner's GPU stream can all read and write."""

import ctypes
import enum
import mmap
import os
from functools import cached_property

import torch

from ..isolation import libc
from .cuda_memory import call_driver

_DEVICE_MAPPED = 2


class Word(enum.IntEnum):
    """Each in a cache line of its own."""

    GATE = 0
    """The judge sets it once the inputs are in place."""
    STARTED = 32
    FINISHED = 64
    HANDED_OVER = 96
    """The results are in the arena."""
    QUEUED = 128
    """How many calls wait behind the gate. One more than all, once the copying of their results does too."""


class Signals:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = libc.memory_file("signals") if descriptor is None else descriptor
        if descriptor is None:
            os.ftruncate(self.descriptor, mmap.PAGESIZE)
        self._page = mmap.mmap(self.descriptor, mmap.PAGESIZE)
        self.words = memoryview(self._page).cast("I")
        self._address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._page)))

    def clear(self) -> None:
        for word in Word:
            self.words[word] = 0

    def hold_stream(self) -> None:
        """Nothing that is put on the current stream from now on runs before the gate opens."""
        self._on_stream("cuStreamWaitValue32_v2", Word.GATE)

    def set_from_stream(self, word: Word) -> None:
        self._on_stream("cuStreamWriteValue32_v2", word)

    def close(self) -> None:
        if "device_address" in vars(self):
            call_driver("cuMemHostUnregister", self._address)
        self.words.release()
        self._page.close()
        os.close(self.descriptor)

    @cached_property
    def device_address(self) -> int:
        """Raises `RuntimeError` where the GPU cannot reach the page."""
        address = ctypes.c_uint64()
        call_driver("cuMemHostRegister_v2", self._address, ctypes.c_size_t(mmap.PAGESIZE), _DEVICE_MAPPED)
        call_driver("cuMemHostGetDevicePointer_v2", ctypes.byref(address), self._address, 0)
        return address.value

    def _on_stream(self, function: str, word: Word) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        call_driver(function, stream, ctypes.c_uint64(self.device_address + 4 * word), 1, 0)
