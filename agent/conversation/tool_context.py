"""The `ToolContext` of one conversation: the run's own problem, and its attempts by their numbers."""

from dataclasses import dataclass, replace
from typing import Literal

from kernelloop.errors import InvalidCandidate, ProblemError

from ...problems.text import clean_candidate
from ...sandbox.languages import LanguageName
from ...sandbox.verdict import ProblemReport
from ..brief import Brief
from ..case_names import CaseNames
from ..history import History
from ..ledger import Entry, Extras
from ..tools.results import AttemptResult, result_of
from .threads import Thread


@dataclass
class MustJudge(Exception):
    """The call is answered once the run has judged this."""

    source: str
    extras: Extras
    parent: Entry | None


class MustCompile(Exception):
    """The call is answered once torch.compile has been run on the reference."""


@dataclass(frozen=True)
class RunToolContext:
    run_brief: Brief
    compiled: ProblemReport | None
    history: History
    thread: Thread

    def brief(self, problem: str | None, backend: LanguageName | None, *, compiled: bool, full: bool) -> Brief:
        if compiled and self.compiled is None:
            raise MustCompile
        own = self.run_brief
        report = self.compiled if compiled and self.compiled and not self.compiled.error else own.report
        return replace(Brief.of(own.problem, report, own.options, backend or own.backend), memory=own.memory)

    def choose_target(self, gpu: str) -> None:
        raise ProblemError("A run writes for its own device.")

    def judge(self, problem: str | None, source: str, extras: Extras, parent: str | None) -> AttemptResult:
        try:
            source = clean_candidate(source)
        except InvalidCandidate as error:
            raise ProblemError(str(error)) from None
        raise MustJudge(source, extras, self._judged(self._entry(parent)) if parent else self.last_judged)

    def attempt(self, problem: str | None, id: str | None, default: Literal["best", "last"]) -> AttemptResult:
        best = next(iter(self.history.ranking()), None)
        found = self._entry(id) if id else (self.last or best) if default == "last" else best
        if found is None:
            raise ProblemError(f"There is no {default} attempt yet.")
        return self.result(found).model_copy(update={"source": found.proposal.source})

    def read_file(self, path: str) -> str:
        raise ProblemError("A run's model cannot read files.")

    @property
    def last(self) -> Entry | None:
        """The conversation's last candidate, even if it only repeated another, or else the user's kernel."""
        given = [entry for entry in self.history.tries[:1] if entry.proposal.origin == "user"]
        sent = [entry for entry in self.thread.entries if entry.proposal.source is not None]
        return next(reversed([*given, *sent]), None)

    @property
    def last_judged(self) -> Entry | None:
        return self.last and self._judged(self.last)

    def _judged(self, entry: Entry) -> Entry:
        """The entry whose verdict stands for this one.

        A repeat was not judged, so that is the attempt that it repeats.
        """
        return entry if entry.attempt else self.history.first_with(entry.proposal.source or "") or entry

    def result(self, entry: Entry) -> AttemptResult:
        number, parent = str(entry.proposal.number), self.history.parent_of(entry)
        if entry.verdict is None:
            state = "done" if entry.proposal.skipped else "running"
            return AttemptResult(id=number, state=state, feedback=entry.proposal.skipped or "No verdict yet.")
        verdict = CaseNames(self.run_brief.problem).in_verdict(entry.verdict)
        return result_of(number, verdict, parent and str(parent.proposal.number), parent and parent.verdict)

    def _entry(self, id: str) -> Entry:
        found = self.history.numbered(int(id)) if id.isdecimal() and len(id) < 10 else None
        if found is None or found.proposal.source is None:
            raise ProblemError(f"This run has no attempt {id[:40]!r}. Attempts go by the number in their `id`.")
        return found
