"""Proposers that need no model: the user's kernel, a problem's starter kernels, and wrappers of the reference."""

from collections.abc import Sequence

from kernelloop.errors import InvalidCandidate, ProblemError

from ...problems.source.candidates import settled_candidate
from ...problems.source.catalog import starters
from ...sandbox.languages import LanguageName, language_of
from ..brief import Brief
from ..history import History, needs_judging
from .base import Draft, Intent
from .library_starters import library_starters
from .wrappers import wrappers


class Given:
    """The kernel that the user starts from."""

    def __init__(self, source: str | None) -> None:
        try:
            self._source = None if source is None else settled_candidate(source)
        except InvalidCandidate as error:
            raise ProblemError(f"Cannot start from this file. {error}") from None

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | None:
        if self._source is None or history.first_with(self._source):
            return None
        return Intent("user", "your kernel", Draft(self._source))


class Starters:
    def __init__(self, brief: Brief, backend: LanguageName | None) -> None:
        self._starters = [
            starter
            for starter in (*starters(brief.problem), *library_starters(brief.problem, brief.device_kind))
            if starter.device == brief.device_kind
            and backend in (None, language_of(starter.source, starter.device).name)
        ]

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | None:
        untried = next((starter for starter in self._starters if not history.first_with(starter.source)), None)
        return untried and Intent("starter", untried.name, Draft(untried.source))


class Wrappers:
    """The reference itself, under `torch.compile` or captured as a CUDA graph."""

    def __init__(self, brief: Brief) -> None:
        self._wrappers = wrappers(brief)
        self._one_at_a_time = brief.device_kind == "cpu"

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | None:
        if self._one_at_a_time and any(needs_judging(entry) and not entry.verdict for entry in history.tries):
            return None
        for wrapper in self._wrappers:
            tried = history.first_with(wrapper.source)
            if tried is None:
                return Intent("builtin", wrapper.label, Draft(wrapper.source))
            if wrapper.compiles and tried.verdict and tried.verdict.status == "timeout":
                break  # The later modes take longer still.
        return None
