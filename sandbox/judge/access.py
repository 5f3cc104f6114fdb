"""A judge's share of a GPU. Checks of several attempts run side by side, and stop while any one is timed.

For a timing, the other judges freeze their runners and wait. Builds, first passes, starting judges and a judge's
drawing of weights go on. A runner stays frozen even while Inductor compiles, since nothing else keeps it off the GPU.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import torch

from ..devices.locks import MEMORY_SLICES, SLICE_OF_MEMORY
from ..ipc.messages import GpuAccess, Hold, IsDeviceWanted, JudgeRequest, ToWorker
from ..runtime.quiet import runs_no_other_kernels

Made = TypeVar("Made")

POLL_SECONDS = 0.01
_LEAST_TURN_SECONDS = 0.1
"""Each judge's least time between two timings. Without it, a stream of timings would leave no time for checks."""
_SLICE_SHARE = SLICE_OF_MEMORY / 16
"""The inputs or weights that one memory slice can judge, as a share of the GPU's memory.

Judging takes about 16 times their size.
"""


class Freezable(Protocol):
    def freeze(self) -> None: ...

    def resume(self) -> None: ...


class DeviceAccess:
    def __init__(self, ask: Callable[[ToWorker], dict[str, Any]], runners: Callable[[], list[Freezable]]) -> None:
        self._ask, self._runners = ask, runners
        self._access: GpuAccess = "alone"
        self._polled = 0.0
        self._slice_bytes = math.inf
        self._slices = self._slices_needed = 1
        self._began_alone = False

    @property
    def is_shared(self) -> bool:
        return self._access == "shared"

    def begin(self, request: JudgeRequest) -> None:
        self._access, self._began_alone = "alone" if request.alone else "none", request.alone
        self._slices, self._slice_bytes = 1, (request.environment.memory_bytes or 0) * _SLICE_SHARE or 1

    def hold(self, access: GpuAccess) -> None:
        if self._access not in ("alone", access):
            self._take(access)

    def make_room(self, size: Callable[[], int] = int) -> None:
        """Takes enough memory slices for inputs or weights of this many bytes, or for the problem's largest so far."""
        if self._access == "alone":
            return
        self._slices_needed = max(self._slices_needed, math.ceil(size() / self._slice_bytes))
        if self._slices_needed > self._slices:
            self._slices = self._slices_needed
            self._take("alone" if self._slices >= MEMORY_SLICES else self._access)

    def yield_device(self) -> None:
        """Lets others use the GPU while a large problem draws its weights, which takes long."""
        if self._slices_needed > MEMORY_SLICES // 2 and not self._began_alone:
            torch.cuda.empty_cache()
            self._take("reserved")
            self._access, self._slices = "shared", 1

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.hold("timing")
        yield
        self.hold("shared")

    @contextmanager
    def released(self) -> Iterator[None]:
        """Gives up the device for the length of a build."""
        before = self._access
        if before != "alone":
            self._take("none")
        yield
        if before != "alone":
            self._take(before)

    def give_way(self, *, runner_is_busy: bool = False) -> None:
        """Returns once no other attempt is being timed. Runners with nothing to answer may then be frozen."""
        if not self.is_shared or time.monotonic() < self._polled + POLL_SECONDS:
            return
        if self._ask(IsDeviceWanted())["wanted"]:
            self._freeze()
            # Freezing a process does not stop the kernels that it has launched.
            if not runner_is_busy or runs_no_other_kernels():
                self._take("shared")
            for runner in self._runners():
                runner.resume()
        self._polled = max(self._polled, time.monotonic())

    def in_background(self, work: Callable[[], Made]) -> Made:
        """Runs long CPU work in a thread, so that it need not stop while another attempt is timed."""
        if not self.is_shared:
            return work()
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            while not wait([future], POLL_SECONDS).done:
                self.give_way(runner_is_busy=True)
            return future.result()

    def _take(self, access: GpuAccess) -> None:
        if self._access != "none":
            self._freeze()
            with suppress(torch.AcceleratorError):
                torch.cuda.synchronize()
        self._ask(Hold(access=access, slices=self._slices))
        self._access, self._polled = access, time.monotonic() + _LEAST_TURN_SECONDS

    def _freeze(self) -> None:
        for runner in self._runners():
            runner.freeze()
