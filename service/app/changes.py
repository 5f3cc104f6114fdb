"""Wakes whoever waits on a job. It is only a hint: waiters read the database, and do so now and then regardless."""

import contextlib
import threading
from collections.abc import Callable, Iterator

POLL_SECONDS = 1.0
"""How soon a change is seen when it was made by another server or command."""


class Changes:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: dict[str, list[Callable[[], object]]] = {}

    def announce(self, job_id: str) -> None:
        with self._lock:
            listeners = list(self._listeners.get(job_id, ()))
        for listener in listeners:
            listener()

    @contextlib.contextmanager
    def listening(self, job_id: str, listener: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._listeners.setdefault(job_id, []).append(listener)
        try:
            yield
        finally:
            with self._lock:
                self._listeners[job_id].remove(listener)
                if not self._listeners[job_id]:
                    del self._listeners[job_id]
