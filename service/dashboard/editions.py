"""Which of the problems that share a name a result belongs to."""

from functools import cache
from typing import NamedTuple

from ..records.problems import ProblemSummary
from ..store import problems
from ..store.db.database import Database


class Edition(NamedTuple):
    problem: ProblemSummary
    label: str
    is_newest: bool
    """Files that were judged without being registered are versions of each other, and of no registered problem."""
    has_namesakes: bool


class Editions:
    """Lives for one page."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.named = cache(self._named)
        self.of = cache(self._of)

    def newest(self, problem_id: str) -> Edition:
        """The latest version of this problem, which may be the problem itself."""
        own = self.of(problem_id)
        alike = (x for x in self.named(own.problem.name) if _has_claim(x.problem) == _has_claim(own.problem))
        return next((each for each in alike if each.is_newest), own)

    def _named(self, name: str) -> list[Edition]:
        """The default comes first."""
        with self._database.read() as connection:
            found = problems.versions(connection, name)
        newest = {_has_claim(each): each for each in reversed(found)}.values()
        return [Edition(each, _label(each), each in newest, len(found) > 1) for each in found]

    def _of(self, problem_id: str) -> Edition:
        with self._database.read() as connection:
            problem = problems.find(connection, problem_id)
        same = (each for each in self.named(problem.name) if each.problem.digest == problem.digest)
        return next(same, Edition(problem, _label(problem), is_newest=False, has_namesakes=True))


def _has_claim(problem: ProblemSummary) -> bool:
    return problem.version is not None or problems.is_builtin(problem)


def _label(problem: ProblemSummary) -> str:
    if problem.version:
        return f"version {problem.version}"
    return "built-in" if problems.is_builtin(problem) else f"file {problem.digest[:6]}"
