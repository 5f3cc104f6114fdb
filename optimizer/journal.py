"""A study's progress: stored as it changes, and often enough to show that it is alive."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kernelloop.errors import Unavailable

from .backend import StudyBackend
from .records import Decision, Study

_PULSE_SECONDS = 1.0
_WAITING = ": waiting for the device, which another study or attempt holds"


class StudyJournal:
    def __init__(
        self, backend: StudyBackend, study: Study, stop: threading.Event, on_step: Callable[[str], None]
    ) -> None:
        """`stop` is set when someone asks the study to stop."""
        self.study, self.progress, self.stop = study, study.progress, stop
        self._backend, self._on_step = backend, on_step
        self._saving, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._pulse, daemon=True).start()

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
        self.progress = self.progress.model_copy(update=changes)
        with suppress(Unavailable):  # The next pulse tries again.
            self._save()

    def close(self) -> Study:
        self._closed.set()
        self._save()
        return self.study

    def _pulse(self) -> None:
        while not self._closed.wait(_PULSE_SECONDS):
            with suppress(Unavailable):
                self._save()

    def _save(self) -> None:
        with self._saving:
            self.study = self._backend.save(self.study.id, self.progress)
        if self.study.state == "stopping":
            self.stop.set()
