"""What an MCP client's tools see: every problem and attempt of a gateway, and the files of this machine."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

from kernelloop.errors import ProblemError

from ...agent.brief import Brief, refuse_unusable_backend
from ...agent.ledger import Extras
from ...agent.tools.results import AttemptResult, result_of
from ...problems.source import catalog
from ...problems.spec import Problem
from ...sandbox.languages import LanguageName
from ...sandbox.options import Options
from ..gateway import Gateway
from ..library.exporting import best_attempt
from ..records.attempts import Attempt, Details


class GatewayDesk:
    def __init__(self, gateway: Gateway, problem: str | None, options: Options, wait_seconds: float) -> None:
        self.gateway, self.options, self.wait_seconds = gateway, options, wait_seconds
        self._default_problem = problem
        self._latest: dict[str, str] = {}
        self._newest_problem: str | None = None

    def brief(self, problem: str | None, backend: LanguageName | None, *, compiled: bool) -> Brief:
        found = self.problem(problem)
        refuse_unusable_backend(backend, self.options, {device.kind for device in self.gateway.devices()})
        report = self.gateway.describe(found, self.options.model_copy(update={"show_compiled": compiled}))
        brief = Brief.of(found, report, self.options, backend)
        return replace(brief, memory=self.gateway.memory(found, brief.device_kind))

    def judge(self, problem: str | None, source: str, extras: Extras, parent: str | None) -> AttemptResult:
        deadline = time.monotonic() + self.wait_seconds
        is_implied = parent is not None and not (problem or self._default_problem)
        found = self.problem(self.gateway.get(parent).problem_id if parent and is_implied else problem)
        leaders = self.gateway.leaderboard(found, limit=1, rank=self.options.rank)
        best = max([1.0, *(each.ranked_ratio(self.options.rank) for each in leaders)])
        options = extras.applied_to(self.options.model_copy(update={"counters_above": best}))
        attempt = self.gateway.submit(found, source, options, Details(parent=parent or self._latest.get(found.digest)))
        self._latest[found.digest], self._newest_problem = attempt.id, attempt.problem_id
        return self.result(self.gateway.wait(attempt.id, max(0, deadline - time.monotonic())))

    def attempt(self, problem: str | None, id: str | None, default: Literal["best", "last"]) -> AttemptResult:
        if id is None and default == "last":
            id = self._latest.get(self.problem(problem or self._default_problem or self._newest_problem).digest)
        return self.result(self.find_attempt(problem, id))

    def read_file(self, path: str) -> str:
        file = Path(path).expanduser()
        if not os.path.exists(file):  # noqa: PTH110 (never raises)
            raise ProblemError(f"There is no file {file.absolute()}.")
        return catalog.read_candidate(file)

    def problem(self, name: str | None) -> Problem:
        if not (name := name or self._default_problem):
            raise ProblemError("Name a problem. list_problems shows them, and add_problem adds your own.")
        return self.gateway.find_problem(name)

    def find_attempt(self, problem: str | None, id: str | None) -> Attempt:
        """With its source. Without an id, the problem's best."""
        if id:
            return self.gateway.get(id, source=True)
        return best_attempt(self.gateway, self.problem(problem), self.options.rank)

    def result(self, attempt: Attempt) -> AttemptResult:
        if attempt.verdict is None:
            stage = f" (stage: {attempt.stage})" if attempt.stage else ""
            feedback = f"No verdict yet{stage}. Call wait_for_verdict with this id."
            result = AttemptResult(id=attempt.id, state=attempt.state, parent=attempt.parent, feedback=feedback)
        else:
            parent = self.gateway.get(attempt.parent).verdict if attempt.parent else None
            result = result_of(attempt.id, attempt.verdict, attempt.parent, parent)
        return result.model_copy(update={"source": attempt.source})
