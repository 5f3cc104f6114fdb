"""Prepares compiled plans side by side, while the study goes on with other work."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

from kernelloop.errors import Cancelled

from ..sandbox.machine_faults import Killed
from .bench.process import WorkloadFailed
from .bench.protocol import PlanProcess
from .plans import Plan

Prepare = Callable[[threading.Event], PlanProcess]
"""Starts a plan's process and warms it up, unless the event is set."""


@dataclass(eq=False)
class _Job:
    prepare: Prepare
    cancel: threading.Event = field(default_factory=threading.Event)
    result: Future[PlanProcess] = field(default_factory=Future)


class CompileQueue:
    def __init__(self, width: int) -> None:
        self._pool, self._lock = ThreadPoolExecutor(width), threading.Lock()
        self._jobs: dict[Plan, _Job] = {}
        self._waiting: list[_Job] = []

    @property
    def plans(self) -> list[Plan]:
        """Those that have not been taken or dropped."""
        return [*self._jobs]

    def submit(self, plan: Plan, prepare: Prepare, *, first: bool = False) -> None:
        self._jobs[plan] = job = _Job(prepare)
        with self._lock:
            self._waiting.insert(0 if first else len(self._waiting), job)
        self._pool.submit(self._work_on_next)

    def take_finished(self, seconds: float = 0) -> tuple[Plan, PlanProcess | WorkloadFailed] | None:
        """Waits so long for one. The caller closes its process."""
        wait([job.result for job in self._jobs.values()], seconds, FIRST_COMPLETED)
        if (plan := next((plan for plan, job in self._jobs.items() if job.result.done()), None)) is None:
            return None
        try:
            return plan, self._jobs.pop(plan).result.result()
        except (WorkloadFailed, Killed) as failure:  # A compiler may take all memory.
            return plan, WorkloadFailed(str(failure))

    def drop(self, plan: Plan) -> None:
        (job := self._jobs.pop(plan)).cancel.set()
        job.result.add_done_callback(_close_result)

    def close(self) -> None:
        for plan in self.plans:
            self.drop(plan)
        self._pool.shutdown()

    def _work_on_next(self) -> None:
        with self._lock:
            job = self._waiting.pop(0)
        try:
            if job.cancel.is_set():
                raise Cancelled
            job.result.set_result(job.prepare(job.cancel))
        except BaseException as error:
            job.result.set_exception(error)


def _close_result(result: Future[PlanProcess]) -> None:
    with suppress(BaseException):
        result.result().close()
