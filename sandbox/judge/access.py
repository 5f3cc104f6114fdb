"""A judge's share of a GPU. Checks of several attempts run side by side, and stop while any one is timed."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import torch

from ..devices.locks import SEATS
from ..ipc.messages import GpuAccess, Hold, IsDeviceWanted, JudgeRequest, ToWorker
from ..runtime.quiet import runs_no_other_kernels

Made = TypeVar("Made")

POLL_SECONDS = 0.01
_LEAST_TURN_SECONDS = 0.1
"""Or a stream of attempts to be timed would leave no time for checks."""
_SEAT_SHARE = 1 / 10 / 16
"""Of the GPU's memory, for inputs or weights. A seat has a tenth of it, and judging takes about 16 times their size."""


class Freezable(Protocol):
    def freeze(self) -> None: ...

    def resume(self) -> None: ...


class DeviceAccess:
    def __init__(self, ask: Callable[[ToWorker], dict[str, Any]], runners: Callable[[], list[Freezable]]) -> None:
        self._ask, self._runners = ask, runners
        self._access: GpuAccess = "alone"
        self._polled = 0.0
        self._seat_bytes = math.inf
        self._seats = self._seats_needed = 1
        self._began_alone = False

    @property
    def is_shared(self) -> bool:
        return self._access == "shared"

    def begin(self, request: JudgeRequest) -> None:
        self._access, self._began_alone = "alone" if request.alone else "none", request.alone
        self._seats, self._seat_bytes = 1, (request.environment.memory_bytes or 0) * _SEAT_SHARE or 1

    def hold(self, access: GpuAccess) -> None:
        if self._access not in ("alone", access):
            self._take(access)

    def make_room(self, size: Callable[[], int] = int) -> None:
        """For inputs or weights of this many bytes, and for the largest that this problem has had."""
        if self._access == "alone":
            return
        self._seats_needed = max(self._seats_needed, math.ceil(size() / self._seat_bytes))
        if self._seats_needed > self._seats:
            self._seats = self._seats_needed
            self._take("alone" if self._seats >= SEATS else self._access)

    def stand_back(self) -> None:
        """Before weights are drawn. For a large problem that takes long, and others can use the GPU meanwhile."""
        if self._seats_needed > SEATS // 2 and not self._began_alone:
            torch.cuda.empty_cache()
            self._take("reserved")
            self._access, self._seats = "shared", 1

    @contextmanager
    def timing(self) -> Iterator[None]:
        self.hold("timing")
        yield
        self.hold("shared")

    @contextmanager
    def released(self) -> Iterator[None]:
        """For a build, during which the worker gives up the device."""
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
        """For long work on the CPU, which need not stop while another attempt is timed."""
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
        self._ask(Hold(access=access, seats=self._seats))
        self._access, self._polled = access, time.monotonic() + _LEAST_TURN_SECONDS

    def _freeze(self) -> None:
        for runner in self._runners():
            runner.freeze()
