"""Which problems a worker's idle judges are likely to hold, so that the queue can send their attempts next."""

import threading
from collections import Counter, deque

from ..store.queue import Preference, QueuedJob

MOST_OVERTAKINGS = 8
"""In a row, of one submitter. Then its oldest job goes, so a stream of attempts at one problem cannot starve that."""
_REMEMBERED = 8


class WarmProblems:
    """Of one lane. A judge serves one attempt at a time, so each attempt that ends makes room for one more."""

    def __init__(self) -> None:
        self._idle: deque[str] = deque(maxlen=_REMEMBERED)
        self._overtakings = Counter[tuple[str, int]]()
        self._lock = threading.Lock()

    def preferred(self) -> Preference:
        with self._lock:
            overdue = [line for line, count in self._overtakings.items() if count >= MOST_OVERTAKINGS]
            return Preference(list(self._idle), overdue)

    def claimed(self, job: QueuedJob) -> None:
        with self._lock:
            if job.overtook:
                self._overtakings[job.submitter, job.priority] += 1
            else:
                del self._overtakings[job.submitter, job.priority]
            if job.problem_id and job.problem_id in self._idle:
                self._idle.remove(job.problem_id)

    def ended(self, job: QueuedJob) -> None:
        with self._lock:
            if job.problem_id:
                self._idle.appendleft(job.problem_id)
