"""What an MCP client's tools see: every problem and attempt of a gateway, and the files of this machine."""

import os
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from kernelloop.errors import NotFound, ProblemError

from ...agent.brief import Brief, refuse_unusable_backend, runs_on_cpu
from ...agent.case_names import CaseNames
from ...agent.ledger import Extras
from ...agent.tools.results import AttemptResult, result_of
from ...problems.source import catalog
from ...problems.spec import Problem
from ...sandbox.devices.targets import find_target
from ...sandbox.languages import LanguageName
from ...sandbox.options import Options
from ...sandbox.verdict import Environment, ProblemReport
from ..gateway import Gateway
from ..library.exporting import best_attempt
from ..records.attempts import Attempt, AttemptFilter, Details, ranked
from .background import in_background

FIRST_WAIT_SECONDS = 5.0
"""For a reference to run, before a problem is given without its report."""


class GatewayToolContext:
    def __init__(self, gateway: Gateway, problem: str | None, options: Options, wait_seconds: float) -> None:
        self.gateway, self.options, self.wait_seconds = gateway, options, wait_seconds
        self._default_problem = problem
        self._latest: dict[str, str] = {}
        self._newest_problem: str | None = None
        self._reports: dict[tuple[str, bool], Future[ProblemReport]] = {}
        self._case_names: dict[str, CaseNames] = {}

    def brief(self, problem: str | None, backend: LanguageName | None, *, compiled: bool, full: bool) -> Brief:
        """The problem's brief, with what is known when the call's time is up. The rest goes on being measured."""
        deadline, found, devices = time.monotonic() + self.wait_seconds, self.problem(problem), self.gateway.devices()
        kinds = {device.kind for device in devices}
        refuse_unusable_backend(backend, self.options, kinds)
        kind = "cpu" if runs_on_cpu(self.options, kinds) else "cuda"
        device = next((each for each in devices if each.kind == kind), None)
        known = device and Environment(device=device.name, **device.model_dump(include={"hardware", "arch"}))
        report = ProblemReport(environment=known or Environment(device=kind, hardware="Not known yet"))
        brief = replace(Brief.of(found, report, self.options, backend), lacks="report")
        # On the CPU, a reference that is sized for a GPU would hold up every build for minutes.
        if (full or not brief.target) and (report := self._report(found, deadline, is_patient=compiled or full)):
            brief = Brief.of(found, report, self.options, backend)
            if compiled and not brief.target:
                report = self._report(found, deadline, is_patient=True, compiled=True)
                brief = Brief.of(found, report, self.options, backend) if report else replace(brief, lacks="compiled")
        return replace(brief, memory=self.gateway.memory(found, brief.device_kind))

    def _report(
        self, problem: Problem, deadline: float, *, is_patient: bool, compiled: bool = False
    ) -> ProblemReport | None:
        """The problem's audit, or None while it is running. A second call for it waits longer."""
        key, seconds = (problem.digest, compiled), deadline - time.monotonic()
        if (pending := self._reports.get(key)) is None:
            options = self.options.model_copy(update={"show_compiled": compiled})
            pending = self._reports[key] = in_background(lambda: self.gateway.describe(problem, options))
            seconds = seconds if is_patient else min(seconds, FIRST_WAIT_SECONDS)
        if not wait([pending], max(seconds, 0)).done:
            return None
        self._reports.pop(key, None)
        return pending.result()

    def choose_target(self, gpu: str) -> None:
        try:
            self.options = self.options.model_copy(update={"target_gpu": find_target(gpu).name})
        except ValueError as error:
            raise ProblemError(f"target_gpu cannot be {gpu[:100]!r}: {error}.") from None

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
        """An attempt with its source.

        Without an id, this submitter's own best, since what a tool returns goes to a model's provider.
        """
        if id:
            return self.gateway.get(id, source=True)
        found = self.problem(problem)
        best = best_attempt(self.gateway, found, self.options.rank)
        return best if best.submitter == self._submitter else self._own_best(found)

    def _own_best(self, problem: Problem) -> Attempt:
        """This submitter's best attempt, on the hardware and with the settings of its newest."""
        where = AttemptFilter(problem_digest=problem.digest, status="correct", submitter=self._submitter)
        own = [x for x in self.gateway.attempts(where, limit=200).items if x.is_usable and x.ratio and not x.verifies]
        if not own:
            raise NotFound(f"No attempt of yours at {problem.name} has been correct and timed yet.")
        best = ranked([each for each in own if each.ranking_key == own[0].ranking_key], self.options.rank)[0]
        return self.gateway.get(best.id, source=True)

    @cached_property
    def _submitter(self) -> str:
        return self.gateway.whoami().name

    def result(self, attempt: Attempt) -> AttemptResult:
        if attempt.verdict is None:
            stage = f" (stage: {attempt.stage})" if attempt.stage else ""
            stage += ": other work has the device" if attempt.stage == "wait" else ""
            feedback = f"No verdict yet{stage}. Call wait_for_verdict with this id."
            result = AttemptResult(id=attempt.id, state=attempt.state, parent=attempt.parent, feedback=feedback)
        else:
            parent = self.gateway.get(attempt.parent).verdict if attempt.parent else None
            if attempt.problem_id not in self._case_names:
                self._case_names[attempt.problem_id] = CaseNames(self.gateway.problem(attempt.problem_id))
            verdict = self._case_names[attempt.problem_id].in_verdict(attempt.verdict)
            result = result_of(attempt.id, verdict, attempt.parent, parent)
        return result.model_copy(update={"source": attempt.source})
