"""The gateway for when there is no server: the same database and queue, with a worker inside this process."""

import contextlib
import logging
import threading

from kernelloop.errors import Unavailable

from ..app.changes import Changes
from ..app.core import Service
from ..app.direct import DirectGateway
from ..records.common import OWNER, DeviceState
from ..store import queue, results
from ..store.db import schema
from ..store.db.database import Database
from ..worker.device_pool import DevicePool
from ..worker.machine import MachinePool
from ..worker.worker import Worker

# A command shows verdicts, and not the worker's log, unless it sets up logging itself.
logging.getLogger("kernelloop.service").addHandler(logging.NullHandler())


class LocalGateway(DirectGateway):
    """Closing it cancels whatever it has not finished."""

    def __init__(self, device_pool: DevicePool | None = None, database_url: str | None = None) -> None:
        database, changes = Database(database_url), Changes()
        self._worker = _OwnWorker(database, device_pool or MachinePool(warm=False), changes)
        super().__init__(Service(database, self._worker, changes), OWNER)

    def close(self) -> None:
        self._worker.close()
        self._database.close()

    def _attend(self, job_id: str) -> None:
        """Take over a job that a killed command left behind."""
        pool = self._worker.pool
        with self._database.read() as connection:
            unowned = queue.is_unowned(connection, job_id)
        if unowned:
            with self._database.write() as connection:
                queue.adopt(connection, job_id, pool)
            self._worker.wake()


class _OwnWorker:
    """Starts when there is first something to judge."""

    def __init__(self, database: Database, device_pool: DevicePool, changes: Changes) -> None:
        self._database, self._device_pool, self._changes = database, device_pool, changes
        self._lock = threading.Lock()
        self._closed = False
        self._worker: Worker | None = None

    def devices(self) -> list[DeviceState]:
        # Every way of adding a job asks for the devices first, and outside its transaction.
        self._started()
        return self._device_pool.devices()

    @property
    def pool(self) -> str:
        return self._started().pool

    def wake(self) -> None:
        if self._worker is not None:
            self._worker.wake()

    def close(self) -> None:
        with self._lock:
            worker, self._worker, self._closed = self._worker, None, True
        if worker is not None:
            with contextlib.suppress(Unavailable), self._database.write() as connection:
                results.cancel(connection, schema.jobs.c.pool == worker.pool)
            worker.close()
        self._device_pool.close()

    def _started(self) -> Worker:
        with self._lock:
            if self._closed:
                raise Unavailable("The gateway has been closed.", "closed")
            self._worker = self._worker or Worker(
                self._database, self._device_pool, self._changes.announce, shared=False
            )
            return self._worker
