"""What an MCP client's tools see: every problem and attempt of a gateway, and the files of this machine."""

import os
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, cast

from kernelloop.errors import NotFound, ProblemError

from ...agent.brief import Brief, refuse_unusable_backend
from ...agent.ledger import Extras
from ...agent.tools.results import AttemptResult, result_of
from ...problems.source import catalog
from ...problems.spec import Problem
from ...sandbox.languages import LanguageName
from ...sandbox.options import Options
from ..app.direct import DirectGateway
from ..client.gateway import Client
from ..gateway import Gateway
from ..library.exporting import best_attempt
from ..records.attempts import Attempt, AttemptFilter, Details, ranked
from ..records.common import Caller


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
        """With its source. Without an id, this submitter's best: what a tool returns goes to a model's provider."""
        if id:
            return self.gateway.get(id, source=True)
        found = self.problem(problem)
        best = best_attempt(self.gateway, found, self.options.rank)
        return best if best.submitter == self._submitter else self._own_best(found)

    def _own_best(self, problem: Problem) -> Attempt:
        """On the hardware and with the settings of the newest."""
        where = AttemptFilter(problem_digest=problem.digest, status="correct", submitter=self._submitter)
        own = [x for x in self.gateway.attempts(where, limit=200).items if x.is_usable and x.ratio and not x.verifies]
        if not own:
            raise NotFound(f"No attempt of yours at {problem.name} has been correct and timed yet.")
        best = ranked([each for each in own if each.ranking_key == own[0].ranking_key], self.options.rank)[0]
        return self.gateway.get(best.id, source=True)

    @cached_property
    def _submitter(self) -> str:
        if isinstance(self.gateway, DirectGateway):
            return self.gateway.caller.name
        return cast(Client, self.gateway)._http.get(Caller, "/v1/whoami").name

    def result(self, attempt: Attempt) -> AttemptResult:
        if attempt.verdict is None:
            stage = f" (stage: {attempt.stage})" if attempt.stage else ""
            feedback = f"No verdict yet{stage}. Call wait_for_verdict with this id."
            result = AttemptResult(id=attempt.id, state=attempt.state, parent=attempt.parent, feedback=feedback)
        else:
            parent = self.gateway.get(attempt.parent).verdict if attempt.parent else None
            result = result_of(attempt.id, attempt.verdict, attempt.parent, parent)
        return result.model_copy(update={"source": attempt.source})
