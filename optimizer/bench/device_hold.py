"""How a study holds its device while it times or checks a plan."""

import fcntl
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...sandbox.devices.inventory import Device
from ...sandbox.devices.locks import MEMORY_SLICES, SLICE_OF_MEMORY, DeviceLock


class DeviceHold:
    """On a GPU it takes turns as a judge does, if its memory allows.

    To have all memory it must wait until every verdict is in, and nothing compiles while it waits.
    """

    def __init__(self, device: Device, cancel: threading.Event) -> None:
        self._device, self.lock = device, DeviceLock([device], cancel)
        self._one_thread = threading.Lock()
        self.needed_bytes: int | None = None
        """What it may allocate meanwhile. While that is unknown, it takes the whole device."""

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Nothing else runs on the device."""
        with self.checking():
            self._compute(fcntl.LOCK_EX)
            yield

    @contextmanager
    def checking(self) -> Iterator[None]:
        slices = MEMORY_SLICES
        if self._device.kind == "cuda" and self._device.memory_bytes and self.needed_bytes is not None:
            slices = math.floor(self.needed_bytes / (self._device.memory_bytes * SLICE_OF_MEMORY)) + 1
        with self._one_thread:
            try:
                self.lock.acquire(alone=slices > MEMORY_SLICES // 2, slices=slices)
                self._compute(fcntl.LOCK_SH)
                yield
            finally:
                self.lock.release()

    @contextmanager
    def between_timings(self) -> Iterator[None]:
        """Inside `timing`, for a long check."""
        self._compute(fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._compute(fcntl.LOCK_EX)

    def _compute(self, kind: int) -> None:
        self.lock.compute(None if self.lock.is_alone else kind)
