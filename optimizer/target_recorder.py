"""Has a study's targets recorded as problems, each when it is first wanted."""

from pathlib import Path
from typing import Any

from kernelloop.folders import FolderInUse, files_under, free_name, write_folder

from ..problems.source.catalog import resolve_problem
from ..problems.spec import Problem
from .backend import StudyBackend
from .bench.protocol import Bench
from .journal import StudyJournal
from .workload.report import WorkloadProfile


class TargetRecorder:
    def __init__(self, bench: Bench[Any], backend: StudyBackend, journal: StudyJournal, out: Path | None) -> None:
        """`out` is where a profile's problems stay. Without it, they are stored in the database."""
        self._bench, self._backend, self._journal, self._out = bench, backend, journal, out
        self._folder = bench.folder / "targets"
        self._tried: dict[str, str | None] = {}

    @property
    def failures(self) -> list[str]:
        return [*filter(None, self._tried.values())]

    def failure_of(self, name: str) -> str | None:
        """Records it, unless that was tried. None if it has a problem."""
        if name not in self._tried:
            self._journal.step(f"recording {name}")
            self._tried[name] = self._bench.record(name, self._folder)
        return self._tried[name]

    def problem_of(self, name: str) -> Problem:
        title = f"{self._journal.study.workload[:100]}/{name[:90]}"
        return resolve_problem(str(self._folder / name)).model_copy(update={"name": title})

    def with_problems(self, profile: WorkloadProfile) -> WorkloadProfile:
        """Records every target, and puts its problem where it outlasts the study."""
        targets = [
            each.model_copy(update={"problem": self._kept(each.name)}) if each.is_recordable else each
            for each in profile.targets
            if not (each.is_recordable and self.failure_of(each.name))
        ]
        return profile.model_copy(update={"targets": targets, "notes": [*profile.notes, *self.failures]})

    def _kept(self, name: str) -> str:
        """Returns its folder or its id."""
        if self._out is None:
            return self._backend.problem_id(self.problem_of(name))
        files, kept = files_under(self._folder / name), self._out.absolute() / name
        try:
            write_folder(files, kept)
        except FolderInUse:
            self._journal.note(f"{kept} holds edits of yours, so the new recording is in {(kept := free_name(kept))}.")
            write_folder(files, kept)
        return str(kept)
