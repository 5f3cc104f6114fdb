"""Lets processes do untimed work, such as compiling, in slices between others' timings."""

import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kernelloop.errors import Cancelled

from ...sandbox.devices.inventory import Device
from ...sandbox.devices.locks import DeviceLock
from .process import WorkloadProcess

_SLICE_SECONDS = 0.7
"""Whoever wants the device waits this long at most."""
_GAP_SECONDS = 0.005


class TimeSlices:
    """Compiling runs kernels and takes cores, so it must not overlap anyone's timing. Outside a slice it is frozen."""

    def __init__(self, device: Device) -> None:
        self._closed, self._changed = threading.Event(), threading.Condition()
        self._lock = DeviceLock([device], self._closed)
        self._is_gpu = device.kind == "cuda"
        self._members: set[WorkloadProcess] = set()
        self._thread = threading.Thread(target=self._hand_out, daemon=True)
        self._thread.start()

    @contextmanager
    def sharing(self, process: WorkloadProcess) -> Iterator[None]:
        """The caller must not hold the device."""
        with self._changed:
            process.pause()
            self._members.add(process)
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._members.remove(process)
                process.resume()
                self._changed.notify()

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify()
        self._thread.join()

    def _hand_out(self) -> None:
        with suppress(Cancelled):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._members or self._closed.is_set())
                # On a GPU, a slice is as a judge's checks, which need not have the device alone.
                self._lock.acquire(alone=not self._is_gpu)
                try:
                    self._lock.compute(fcntl.LOCK_SH if self._is_gpu else None)
                    self._one_slice()
                finally:
                    self._lock.release()
                time.sleep(_GAP_SECONDS)

    def _one_slice(self) -> None:
        with self._changed:
            for process in self._members:
                process.resume()
            self._changed.wait_for(lambda: not self._members or self._closed.is_set(), _SLICE_SECONDS)
            for process in self._members:
                process.pause()
