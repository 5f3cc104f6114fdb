"""The runners that hold the reference, eager and compiled. They stay warm from one attempt to the next."""

from contextlib import suppress
from dataclasses import replace

from ....problems.task import Case
from ...ipc.messages import BuildModel, JudgeRequest, NeedsTime, Rest, RunnerRole
from ..faults import Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle, WorkerChannel
from .floors import ComputeFloor, compute_floor
from .statistics import StoppingRule
from .timer import BaselineFailed, CaseTimer, CaseTimes

_COMPILE_SECONDS = 600
_RULES = {"cuda": StoppingRule(margin=0.01, tie_patience=12, clear_patience=0.5), "cpu": StoppingRule(margin=0.03)}
"""A narrower margin would add little: the variation between processes is about as large."""


class Baselines:
    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._runners: dict[RunnerRole, RunnerHandle] = {}
        self._starting: RunnerHandle | None = None
        self._compile_failure: str | None = None
        self._compute_floors: dict[str, ComputeFloor] = {}

    def start_eager(self, request: JudgeRequest) -> None:
        """Returns at once, so that the runner starts while the judge gets ready."""
        self._runners = {role: runner for role, runner in self._runners.items() if runner.alive}
        if "eager" not in self._runners:
            self._starting = self._runners["eager"] = self._worker.open_runner("eager", request.staged)

    def eager(self, request: JudgeRequest) -> RunnerHandle:
        if self._starting:
            self._starting.await_start()
            self._starting = None
        self._runners["eager"].allow(max(4 * request.options.timeout, _COMPILE_SECONDS))
        return self._runners["eager"]

    def time(self, pair: ModelPair, cases: list[Case]) -> list[CaseTimes]:
        request = pair.context.request
        runners = {"eager": self._runners["eager"]}
        if "compile" in request.options.baselines and not self._compile_failure:
            runners["compile"] = self._compiled(request)
        rule = replace(_RULES[request.staged.device], seconds=max(StoppingRule.seconds / len(cases), 0.4))
        times = [self._time_case(pair, runners, case, rule) for case in cases]
        if "compile" in request.options.baselines and self._compile_failure:
            pair.context.warn("no_compile_baseline", self._compile_failure)
        return times

    def rest(self) -> None:
        for runner in self._runners.values():
            with suppress(Rejected):
                if runner.alive:
                    runner.built_for = runner.built_for if runner.ask(Rest()) else None
                    runner.freeze()

    def _compiled(self, request: JudgeRequest) -> RunnerHandle:
        if "compile" not in self._runners:
            self._runners["compile"] = self._worker.open_runner("compile", request.staged)
            self._runners["compile"].await_start()
        self._runners["compile"].allow(_COMPILE_SECONDS)
        self._worker.tell(NeedsTime(seconds=_COMPILE_SECONDS))
        return self._runners["compile"]

    def _time_case(
        self, pair: ModelPair, runners: dict[str, RunnerHandle], case: Case, rule: StoppingRule
    ) -> CaseTimes:
        try:
            for runner in runners.values():
                _build_model(pair, runner, case)
            times = CaseTimer(pair, runners, case).run(rule)
        except BaselineFailed as failure:
            if failure.runner.role != "compile":
                raise
            self._compile_failure = str(failure)
            runners.pop("compile").end()
            return self._time_case(pair, runners, case, rule)
        if case.name not in self._compute_floors:
            self._compute_floors[case.name] = compute_floor(pair)
        return replace(times, compute_floor=self._compute_floors[case.name])


def _build_model(pair: ModelPair, runner: RunnerHandle, case: Case) -> None:
    """A baseline's outputs are not compared, so the weights of an earlier attempt will do. Its state will not."""
    try:
        if pair.stateful or runner.built_for != case.init:
            runner.ask(BuildModel(init=case.init, seed=pair.context.weight_seed))
            runner.built_for = case.init
    except Rejected as rejection:
        raise BaselineFailed(runner, rejection) from None
