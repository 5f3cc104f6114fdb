"""The device pool that uses this machine's own devices."""

import collections
import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from kernelloop.capacity import usable_cores
from kernelloop.errors import ProblemError

from ...sandbox.devices import inventory as machine
from ...sandbox.options import Options, Stage
from ...sandbox.verdict import ProblemReport, Verdict
from ..records.common import DeviceState
from .device_pool import Assignment, DeviceLost

if TYPE_CHECKING:
    from ...optimizer.bench.bench import WorkloadBench
    from ...sandbox.evaluate import Evaluator

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 30.0
_MAY_BE_THE_DEVICE = ("incorrect", "runtime_error", "timeout", "problem_error", "infra_error")


class MachinePool:
    shares_fate = True

    def __init__(self, *, warm: bool) -> None:
        self._warm = warm
        self._lock = threading.RLock()
        self._evaluator: Evaluator | None = None
        self._faults: dict[str, str | None] = {}
        self._checked_at: float | None = None
        self._busy = collections.Counter[str]()

    def warm_up(self, device: str = "auto") -> None:
        """Start importing torch in the background, ahead of the first attempt."""
        with contextlib.suppress(ProblemError):
            self.evaluator().start(machine.matching_devices(device)[0].kind)

    def evaluator(self) -> "Evaluator":
        """The evaluator is made on first use, since a command that only reads has no need of one."""
        from ...sandbox.evaluate import Evaluator

        with self._lock:
            self._evaluator = self._evaluator or Evaluator(warm=self._warm)
            return self._evaluator

    def devices(self) -> list[DeviceState]:
        if self._checked_at is None or time.monotonic() - self._checked_at > _RECHECK_SECONDS:
            self._check_health()
        return [
            DeviceState(node=socket.gethostname(), fault=self._faults.get(device.name), **vars(device))
            for device in machine.list_devices()
        ]

    def slots(self, devices: Sequence[DeviceState]) -> int:
        """More than one for a device: while it times one attempt, the others build, or wait to go on with checks."""
        count = len(devices)
        return max(2 * count, min(usable_cores(), 16 * count))

    def evaluate(
        self, assignment: Assignment, source: str, cancel: threading.Event, on_stage: Callable[[Stage], None]
    ) -> Verdict:
        with self._placed(assignment) as options:
            verdict = self.evaluator().evaluate(assignment.problem, source, options, cancel=cancel, on_stage=on_stage)
        if verdict.status in _MAY_BE_THE_DEVICE and assignment.place.lane == "cuda" and not cancel.is_set():
            self._check_health()
            used = verdict.environment.device if verdict.environment else options.device
            if fault := self._faults.get(used):
                raise DeviceLost(f"{used} is out of service: {fault}")
        return verdict

    def describe(self, assignment: Assignment) -> ProblemReport:
        with self._placed(assignment) as options:
            return self.evaluator().describe(assignment.problem, options)

    def open_bench(
        self, assignment: Assignment, models: Sequence[str], stop: threading.Event, on_wait: Callable[[], None]
    ) -> "WorkloadBench":
        from ...optimizer.bench.bench import WorkloadBench

        with contextlib.ExitStack() as using:
            options = using.enter_context(self._placed(assignment, always_named=True))
            bench = WorkloadBench(assignment.problem, options, None, [], stop, on_wait, models)
            bench.closing.push(using.pop_all())
        return bench

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    @contextlib.contextmanager
    def _placed(self, assignment: Assignment, *, always_named: bool = False) -> Iterator[Options]:
        """The evaluator picks whichever GPU comes free first, so one is named only when some will not do."""
        options = assignment.options
        of_kind = [device for device in self.devices() if device.kind == assignment.place.lane]
        usable = [device.name for device in of_kind if assignment.place.has(device) and device.fault is None]
        usable = [name for name in usable if ":" not in options.device or name == options.device]
        if not usable:
            raise DeviceLost("no device for it is in service")
        with self._lock:
            name = min(usable, key=self._busy.__getitem__)
            self._busy[name] += 1
        try:
            any_will_do = len(usable) == len(of_kind) and len({device.arch for device in of_kind}) == 1
            yield options if any_will_do and not always_named else options.model_copy(update={"device": name})
        finally:
            with self._lock:
                self._busy[name] -= 1

    def _check_health(self) -> None:
        for device in machine.list_devices():
            fault = machine.device_fault(device)
            if fault != self._faults.get(device.name):
                log.warning("%s is %s", device.name, f"out of service: {fault}" if fault else "back in service")
            self._faults[device.name] = fault
        self._checked_at = time.monotonic()
