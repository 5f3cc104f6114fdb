"""Prometheus metrics. Those of the queue are read from the database, so they survive restarts."""

import collections
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from kernelloop.errors import Unavailable

from ..app.core import Service
from ..store import queue
from ..store.db.schema import attempts, jobs


class Metrics(Collector):
    def __init__(self, service: Service, worker_restarts: Callable[[], int]) -> None:
        self._service = service
        self._worker_restarts = worker_restarts
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("kernelloop_requests", "HTTP requests.", ["route", "status"], registry=registry)
        self._seconds = Histogram("kernelloop_request_seconds", "Time to reply.", ["route"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        try:
            stored = list(self._stored())
        except Unavailable:
            stored = []
        yield from stored
        yield GaugeMetricFamily("kernelloop_database_up", "Whether the database answers.", bool(stored))
        yield CounterMetricFamily("kernelloop_worker_restarts", "Times the worker has died.", self._worker_restarts())

    def _stored(self) -> Iterator[Metric]:
        first = select(func.min(jobs.c.id)).where(jobs.c.state == "queued", jobs.c.kind == "attempt").scalar_subquery()
        by_status = select(attempts.c.status, func.count()).where(attempts.c.status.is_not(None)).group_by("status")
        with self._service.database.read() as connection:
            size = queue.size(connection)
            oldest = connection.scalar(select(attempts.c.created_at).where(attempts.c.id == first))
            verdicts = {(row[0],): row[1] for row in connection.execute(by_status)}
        devices = collections.Counter(
            (device.hardware, "sick" if device.fault else "in_service") for device in self._service.worker.devices()
        )
        yield _gauges("kernelloop_jobs", "Unfinished jobs.", ["state"], {(name,): count for name, count in size})
        yield _gauges("kernelloop_verdicts", "Stored verdicts.", ["status"], verdicts)
        yield _gauges("kernelloop_devices", "Devices.", ["hardware", "state"], devices)
        age = time.time() - oldest if oldest else 0
        yield GaugeMetricFamily("kernelloop_oldest_queued_seconds", "Age of the oldest queued attempt.", age)


def _gauges(name: str, meaning: str, labels: list[str], values: Mapping[Any, int]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
