"""The worker: claims jobs while it has free slots, and keeps their leases alive. It runs no submitted code."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelloop.errors import Unavailable

from ...sandbox.options import Stage
from ..records.common import DeviceState
from ..records.ids import new_id
from ..store import queue, workers
from ..store.db.database import Database
from ..store.queue import QueuedJob
from .device_pool import DevicePool
from .execution import Executor, RunStudy
from .presence import Presence
from .recovery import Stranded, recover_abandoned
from .warm_problems import WarmProblems

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_SWEEP_SECONDS = 5.0
_URGENT_WAIT_SECONDS, _SEEMS_TO_HANG_SECONDS = 1.0, 3.0
_SUSPECT_LOSSES = 2
"""A job that was there for this many deaths runs alone, so that the next one is not blamed on its neighbours."""
_STUDIES_FOR_A_DEVICE = 2
"""Each holds several copies of its model there."""


@dataclass(eq=False)
class _Held:
    job: QueuedJob
    thread: threading.Thread | None = None
    cancel: threading.Event = field(default_factory=threading.Event)
    stage: Stage | None = None
    since: float = field(default_factory=time.monotonic)

    def enter(self, stage: Stage) -> None:
        self.stage, self.since = stage, time.monotonic()

    def has_been_in(self, *stages: Stage, seconds: float) -> bool:
        return self.stage in stages and not self.cancel.is_set() and time.monotonic() - self.since >= seconds


class Worker:
    def __init__(
        self,
        database: Database,
        device_pool: DevicePool,
        on_change: Callable[[str], None],
        *,
        shared: bool,
        slots: int | None = None,
        run_study: RunStudy | None = None,
    ) -> None:
        """A `shared` worker serves everyone's jobs, and any other only those that are put in its own pool.

        Only one with `run_study` takes studies.
        """
        self.id = new_id()
        self.pool = queue.SHARED_POOL if shared else self.id
        self.ticked_at = time.monotonic()
        self._database, self._device_pool, self._on_change, self._slots = database, device_pool, on_change, slots
        self._executor = Executor(database, device_pool, on_change, run_study)
        self._takes_studies = run_study is not None and slots != 0
        self._stranded = [Stranded(database, self.pool), *([Stranded(database, queue.STUDY_POOL)] if run_study else [])]
        self._presence = Presence(self.id)
        self._held: list[_Held] = []
        self._studies: list[_Held] = []
        """Held too, but in no slot: they wait for the jobs that are."""
        self._warm = {lane: WarmProblems() for lane in ("cuda", "cpu")}
        self._woken, self._draining, self._stopped = threading.Event(), threading.Event(), threading.Event()
        self._renewed_at = self._swept_at = self._sought_studies_at = float("-inf")
        self._reported: list[DeviceState] = []
        self._report()
        self._thread = threading.Thread(target=self._serve, name="dispatch", daemon=True)
        self._thread.start()

    def devices(self) -> list[DeviceState]:
        return self._device_pool.devices()

    def wake(self) -> None:
        self._woken.set()

    def drain(self) -> None:
        """Claim no more. Studies go back in the queue, since their searches would wait for ever."""
        self._draining.set()
        self.wake()

    @property
    def is_idle(self) -> bool:
        return not (self._held or self._studies)

    def close(self) -> None:
        """Stop what is running and put it back in the queue, at no cost to it."""
        self._stopped.set()
        self.wake()
        self._thread.join()
        held, deadline = [*self._held, *self._studies], time.monotonic() + 10
        for each in held:
            each.cancel.set()
        for each in held:
            if each.thread and each.job.kind != "audit":
                each.thread.join(max(0, deadline - time.monotonic()))
        with contextlib.suppress(Unavailable), self._database.write() as connection:
            for each in held:
                queue.put_back(connection, each.job)
            queue.share(connection, [self.id])
            workers.forget(connection, [self.id])
        self._presence.close()

    def _serve(self) -> None:
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                self._renew()
                self._sweep()
                self._make_way()
                self._fill()
                self._tend_studies()
            except Unavailable as error:
                log.warning("%s", error)
                self._stopped.wait(_TICK_SECONDS)
            except Exception:
                log.exception("The worker's round failed")
                self._stopped.wait(_TICK_SECONDS)
            self.ticked_at = time.monotonic()
            self._woken.wait(_TICK_SECONDS)

    def _renew(self) -> None:
        """This is also how a cancelled job is noticed."""
        held = [*self._held, *self._studies]
        if not held or time.monotonic() - self._renewed_at < _TICK_SECONDS / 2:
            return
        with self._database.write() as connection:
            kept = queue.renew(connection, [each.job for each in held])
        self._renewed_at = time.monotonic()
        for each in held:
            if each.job.lease not in kept:
                each.cancel.set()
                if each.thread is None:
                    self._held.remove(each)

    def _sweep(self) -> None:
        due = time.monotonic() - self._swept_at >= _SWEEP_SECONDS
        if due or self.devices() != self._reported:
            self._report()
        if due:
            stranded = [job_id for each in self._stranded for job_id in each.sweep(self._reported)]
            for job_id in (*recover_abandoned(self._database), *stranded):
                self._on_change(job_id)
            self._swept_at = time.monotonic()

    def _report(self) -> None:
        devices = self.devices()
        with self._database.write() as connection:
            workers.report(connection, self.id, self.pool, devices)
        self._reported = devices

    def _make_way(self) -> None:
        """For an attempt that waits behind less urgent ones, those go back in the queue. They keep their turn."""
        held = [each for each in list(self._held) if each.job.kind == "attempt"]
        for urgent in (each for each in held if each.has_been_in("wait", seconds=_URGENT_WAIT_SECONDS)):
            lesser = [
                x for x in held if x.job.priority < urgent.job.priority and x.job.place.lane == urgent.job.place.lane
            ]
            if stuck := [each for each in lesser if each.has_been_in("check", "time", seconds=_SEEMS_TO_HANG_SECONDS)]:
                # Those that wait too would take the device first.
                for each in [min(stuck, key=lambda each: each.since), *(x for x in lesser if x.stage == "wait")]:
                    log.info("attempt=%s makes way for attempt=%s", each.job.id, urgent.job.id)
                    each.cancel.set()

    def _fill(self) -> None:
        for lane, warm in self._warm.items():
            while not self._holds_suspect() and (job := self._claim(lane)):
                warm.claimed(job)
                self._held.append(held := _Held(job))
                if not self._holds_suspect():
                    self._start(held)
        if len(held_now := list(self._held)) == 1 and held_now[0].thread is None:
            self._start(held_now[0])

    def _tend_studies(self) -> None:
        """They are rare, so they are not sought in every round."""
        if self._draining.is_set():
            for each in list(self._studies):
                each.cancel.set()
        elif self._takes_studies and time.monotonic() - self._sought_studies_at >= _TICK_SECONDS / 2:
            self._sought_studies_at = time.monotonic()
            for lane in self._warm:
                while job := self._claim_study(lane):
                    self._studies.append(held := _Held(job))
                    self._start(held)

    def _claim_study(self, lane: str) -> QueuedJob | None:
        devices = Counter(x.hardware for x in self._reported if x.kind == lane and x.fault is None)
        held = Counter(each.job.place.hardware for each in list(self._studies))
        if not (models := [model for model in devices if held[model] < _STUDIES_FOR_A_DEVICE * devices[model]]):
            return None
        with self._database.write() as connection:
            return queue.claim(connection, self.id, queue.STUDY_POOL, lane, models)

    def _holds_suspect(self) -> bool:
        return self._device_pool.shares_fate and any(each.job.losses >= _SUSPECT_LOSSES for each in list(self._held))

    def _claim(self, lane: str) -> QueuedJob | None:
        devices = [device for device in self._reported if device.kind == lane and device.fault is None]
        held = [each for each in list(self._held) if each.job.place.lane == lane]
        if self._draining.is_set() or self._stopped.is_set():
            return None
        # Nothing less urgent joins an attempt that waits. A more urgent one may take a slot beyond the usual ones.
        waiting = [
            x.job.priority - 1 for x in held if x.job.kind == "attempt" and x.stage == "wait" and x.job.priority > 0
        ]
        for factor, least in [(1, waiting), (2, [*waiting, min((x.job.priority for x in held), default=1000)])]:
            models = [
                model
                for model in {device.hardware for device in devices}
                if sum(x.job.place.hardware == model for x in held)
                < factor * self._capacity([device for device in devices if device.hardware == model])
            ]
            if len(held) < factor * self._capacity(devices):
                above, warm = max(least, default=-1000), self._warm[lane].preferred()
                with self._database.write() as connection:
                    return queue.claim(connection, self.id, self.pool, lane, models, above, warm)
        return None

    def _capacity(self, devices: list[DeviceState]) -> int:
        return self._device_pool.slots(devices) if self._slots is None else self._slots * len(devices)

    def _start(self, held: _Held) -> None:
        def run() -> None:
            try:
                self._executor.run(held.job, held.cancel, held.enter)
            finally:
                if held.job.kind == "study":
                    self._studies.remove(held)
                else:
                    self._warm[held.job.place.lane].ended(held.job)
                    self._held.remove(held)
                self.wake()

        held.thread = threading.Thread(target=run, name=f"job-{held.job.id}", daemon=True)
        held.thread.start()
        self._on_change(held.job.id)
