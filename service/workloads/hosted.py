"""Carries out a study whose job a server's worker has leased.

The worker drives it, and a device of its pool runs the workload. Each search is a run that the server hosts: the
model's key stays in that process, and a reply that is underway outlives the worker.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kernelloop.errors import Cancelled, Unavailable

from ...agent.settings import RunSettings
from ...optimizer.bench.protocol import Bench
from ...optimizer.records import Study, StudyProgress, TargetSearch
from ...optimizer.study import StudySite, carry_out
from ...problems.spec import Problem
from ...sandbox.options import Options
from ..app.changes import Changes
from ..app.core import Service
from ..app.direct import DirectGateway
from ..app.hosting import RUNS_TO_HOST
from ..records.common import DeviceState
from ..records.runs import Run
from ..store import queue, runs, studies, tokens
from ..store.db.database import Database
from ..store.queue import QueuedJob
from ..worker.device_pool import Assignment, DevicePool
from .backend import GatewayBackend

_POLL_SECONDS = 0.3


@dataclass(frozen=True)
class HostedStudies:
    database: Database
    device_pool: DevicePool
    shared_models: Sequence[str]
    """The only Hugging Face models that a workload may read. It can read no folder of the machine."""
    on_change: Callable[[str], None]
    pool = queue.SHARED_POOL

    def carry_out(self, job: QueuedJob, cancel: threading.Event) -> StudyProgress:
        """Returns the last progress, for the caller to store as it ends the job. After `cancel`, nothing is stored."""
        with self.database.read() as connection:
            study = studies.get(connection, job.id)
            caller = tokens.named(connection, study.submitter)
        gateway, stop = DirectGateway(Service(self.database, self, Changes()), caller), threading.Event()
        if study.state == "stopping":
            stop.set()
        backend = _LeasedBackend(self, gateway, job, study, cancel)
        return carry_out(backend, study, gateway.problem(study.problem_id), StudySite(), stop).progress

    def devices(self) -> list[DeviceState]:
        return self.device_pool.devices()

    def wake(self) -> None:
        """The worker looks at the queue each second."""


class _LeasedBackend(GatewayBackend):
    def __init__(
        self, host: HostedStudies, gateway: DirectGateway, job: QueuedJob, study: Study, cancel: threading.Event
    ) -> None:
        super().__init__(gateway, StudySite())
        self._host, self._runs, self._job, self._study, self._cancel = host, gateway.runs, job, study, cancel

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        """Waits out a database that is away. Without the lease it stores nothing, and tells the study to stop."""
        while not (self._cancel.is_set() or progress.outcome):
            try:
                return self._store(progress)
            except Cancelled:
                self._cancel.set()
            except Unavailable:
                self._cancel.wait(1)
        return self._study.model_copy(update={"state": "stopping", "progress": progress})

    def open_bench(
        self, workload: Problem, options: Options, stop: threading.Event, on_wait: Callable[[], None]
    ) -> Bench[Any]:
        assignment = Assignment(self._job.id, workload, options, self._job.place)
        return self._host.device_pool.open_bench(assignment, self._host.shared_models, stop, on_wait)

    def create_run(self, problem: Problem, settings: RunSettings) -> str:
        return self._runs.create(self.problem_id(problem), settings, self._job.place.hardware).id

    def search(self, run_id: str, settings: RunSettings, stop: threading.Event) -> TargetSearch:
        """A run that the server has already is only waited for. It goes on when this worker gives the study up."""
        self._raise_if_cancelled()
        if self._needs_starting(self._runs.get(run_id)):
            self._runs.reopen(run_id, settings, hosted=True)
            with self._host.database.write() as connection:
                runs.hand_over(connection, run_id)
            self._host.on_change(RUNS_TO_HOST)
        while True:
            with contextlib.suppress(Unavailable):
                if outcome := (run := self._runs.get(run_id)).outcome:
                    return self.searched(run_id, outcome)
                # Losing the lease sets `stop` too, but only after `cancel`.
                if stop.is_set() and not self._cancel.is_set() and run.state != "stopping":
                    self._runs.stop(run_id)
            self._cancel.wait(_POLL_SECONDS)
            self._raise_if_cancelled()

    def _needs_starting(self, run: Run) -> bool:
        if run.finished_at is None:
            return not run.hosted
        return (resumed_at := self._study.progress.resumed_at) is not None and run.finished_at < resumed_at

    def _store(self, progress: StudyProgress) -> Study:
        with self._host.database.write() as connection:
            if not queue.renew(connection, [self._job]):
                raise Cancelled
            studies.save(connection, self._job.id, progress)
            stored = studies.get(connection, self._job.id)
        self._host.on_change(stored.id)
        return stored

    def _raise_if_cancelled(self) -> None:
        if self._cancel.is_set():
            raise Cancelled
