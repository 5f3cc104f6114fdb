"""A study's progress: stored as it changes, and often enough to show that it is alive."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kernelloop.errors import Refused, Unavailable

from .backend import StudyBackend
from .records import Decision, Study

_PULSE_SECONDS = 1.0
_WAITING = ": waiting for the device, which another study or attempt holds"


class StudyJournal:
    def __init__(
        self, backend: StudyBackend, study: Study, stop: threading.Event, on_step: Callable[[str], None]
    ) -> None:
        """`stop` is set when someone asks the study to stop."""
        self.progress, self.stop = study.progress, stop
        self._stored, self._backend, self._on_step = study, backend, on_step
        self._started = time.monotonic() - study.progress.seconds_used
        self._saving, self._closed, self._is_gathering = threading.RLock(), threading.Event(), False
        threading.Thread(target=self._pulse, daemon=True).start()

    @property
    def study(self) -> Study:
        return self._stored.model_copy(update={"progress": self.progress})

    @property
    def seconds(self) -> float:
        """How long the study has been going, pauses left out."""
        return time.monotonic() - self._started

    def step(self, text: str) -> None:
        self._on_step(text)
        self.update(step=text)

    def announce(self, text: str) -> None:
        """A result, and not what the study does next."""
        self._on_step(text)

    def decide(self, decision: Decision) -> None:
        self.update(decisions=[*self.progress.decisions, decision])
        self.announce(f"{decision.target}: {decision.reason}")

    def waiting_for_device(self) -> None:
        if not self.progress.step.endswith(_WAITING):
            self.step(f"{self.progress.step}{_WAITING}")

    def note(self, text: str) -> None:
        self.update(notes=[*self.progress.notes, text])

    def update(self, **changes: Any) -> None:
        with self._saving:
            self.progress = self.progress.model_copy(update=changes)
            if not self._is_gathering:
                with suppress(Unavailable):  # The next pulse tries again.
                    self._save()

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Store the changes of a short block in one write, so that a kill leaves all of them or none."""
        with self._saving:
            was_gathering, self._is_gathering = self._is_gathering, True
            try:
                yield
            finally:
                self._is_gathering = was_gathering
            self.update()

    def close(self) -> Study:
        with self._saving:
            self._closed.set()
            self._save()
        return self._stored

    def _pulse(self) -> None:
        while not self._closed.wait(_PULSE_SECONDS):
            try:
                with self._saving, suppress(Unavailable):
                    if not self._closed.is_set():
                        self._save()
            except Refused:  # It was deleted, or resumed elsewhere, while this process was silent.
                return self.stop.set()

    def _save(self) -> None:
        self.progress = self.progress.model_copy(update={"seconds_used": int(self.seconds)})
        self._stored = self._backend.save(self._stored.id, self.progress)
        if self._stored.state == "stopping":
            self.stop.set()
