"""A study's progress: stored as it changes, and often enough to show that it is alive."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from kernelloop.errors import Unavailable

from ..gateway import StudyBook
from ..records.studies import Study

_PULSE_SECONDS = 1.0


class StudyJournal:
    def __init__(self, book: StudyBook, study: Study, stop: threading.Event, on_step: Callable[[str], None]) -> None:
        """`stop` is set when someone asks the study to stop."""
        self.study, self.progress, self.stop = study, study.progress, stop
        self._book, self._on_step = book, on_step
        self._saving, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._pulse, daemon=True).start()

    def step(self, text: str) -> None:
        self._on_step(text)
        self.update(step=text)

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
            self.study = self._book.save(self.study.id, self.progress)
        if self.study.state == "stopping":
            self.stop.set()
