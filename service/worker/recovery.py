"""Finds jobs that nobody would otherwise finish."""

import logging
import time
from collections.abc import Sequence

from sqlalchemy import Connection, select

from ..records.common import DeviceState
from ..records.placement import Place
from ..store import queue, results, workers
from ..store.db.database import Database
from ..store.db.schema import jobs
from ..store.queue import QueuedJob
from . import presence

log = logging.getLogger(__name__)

MAX_LOSSES = 5
STRANDED_SECONDS = 120.0


def recover_abandoned(database: Database) -> list[str]:
    """Take back the jobs of dead workers, and those whose lease has run out. Returns their ids."""
    dead = presence.dead_workers()
    with database.write() as connection:
        gone = [*dead, *workers.silent(connection)]
        lost = queue.abandoned(connection, dead)
        for job in lost:
            count_loss(connection, job, "its worker died or went silent")
        if gone:
            queue.share(connection, gone)
            workers.forget(connection, gone)
    for worker_id in dead:
        presence.clear(worker_id)
    return [job.id for job in lost]


def count_loss(connection: Connection, job: QueuedJob, why: str) -> None:
    log.warning("%s=%s lost: %s", job.kind, job.id, why)
    if job.losses + 1 < MAX_LOSSES:
        queue.put_back(connection, job, lost=True)
    elif queue.complete(connection, job):
        message = f"It was started {MAX_LOSSES} times and never finished. The last time, {why}."
        results.record_failure(connection, job.id, job.kind, "worker_lost", message)


class Stranded:
    """Ends the jobs whose kind of device has been gone for a while, since they would wait for ever."""

    def __init__(self, database: Database, pool: str) -> None:
        self._database = database
        self._pool = pool
        self._since: dict[Place, float] = {}

    def sweep(self, own_devices: Sequence[DeviceState]) -> list[str]:
        with self._database.read() as connection:
            wanted = queue.places_wanted(connection, self._pool)
            others = workers.shared_devices(connection) if self._pool in (queue.SHARED_POOL, queue.STUDY_POOL) else []
        healthy = [device for device in (*own_devices, *others) if device.fault is None]
        now = time.monotonic()
        self._since = {place: self._since.get(place, now) for place in wanted if not any(map(place.has, healthy))}
        overdue = [place for place, since in self._since.items() if now - since >= STRANDED_SECONDS]
        return [job_id for place in overdue for job_id in self._end(place)]

    def _end(self, place: Place) -> list[str]:
        message = f"No {place.hardware or place.lane} device has been in service for {STRANDED_SECONDS:.0f} s."
        log.error("%s Ending the jobs that wait for one.", message)
        waiting = select(jobs.c.id).filter_by(pool=self._pool, lane=place.lane, hardware=place.hardware, state="queued")
        with self._database.write() as connection:
            return results.fail_jobs(connection, "no_device", message, jobs.c.id.in_(waiting.limit(1000)))
