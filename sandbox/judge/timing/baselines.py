"""The runners that hold the reference, eager and compiled. They stay warm from one attempt to the next."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from ....problems.task import Case
from ...ipc.messages import (
    BuildModel,
    JudgeRequest,
    NeedsTime,
    ReadCompiled,
    Rest,
    RunnerRole,
    Seeding,
    StageReached,
    TimeLaunch,
)
from ..context import AttemptContext
from ..faults import Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle, WorkerChannel
from .bursts import BurstClock
from .floors import Floors, find_floors
from .statistics import StoppingRule
from .supply import CallSupply
from .timer import BaselineFailed, CaseTimer, CaseTimes

_COMPILE_SECONDS = 600
_RULES = {"cuda": StoppingRule(margin=0.01, tie_patience=12, clear_patience=0.2), "cpu": StoppingRule(margin=0.03)}
"""A narrower margin would add little: the variation between processes is about as large."""


class Baselines:
    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._runners: dict[RunnerRole, RunnerHandle] = {}
        self._starting: RunnerHandle | None = None
        self._compile_failure: str | None = None
        self._floors: dict[str, Floors] = {}
        self._calls_taken: dict[str, int] = {}
        """By case, in the last timing."""
        self._launch_seconds: float | None = None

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

    @contextmanager
    def drawing_weights(self, context: AttemptContext, timed: list[Case]) -> Iterator[None]:
        """Eager gave up a large model when it came to rest. It draws another while the candidate draws its own."""
        eager = self._runners["eager"]
        if not timed or eager.built_for is not None:
            yield
            return
        eager.send(BuildModel(init=timed[0].init, seed=context.weight_seed))
        try:
            yield
        finally:
            with _blamed_on(eager):
                eager.receive()
            eager.built_for = timed[0].init

    def time(self, pair: ModelPair, cases: list[Case], seeding: Seeding) -> list[CaseTimes]:
        request = pair.context.request
        runners = {"eager": self._runners["eager"]}
        if "compile" in request.options.baselines and not self._compile_failure:
            runners["compile"] = self._compiled(request)
        rule = replace(_RULES[request.staged.device], seconds=max(StoppingRule.seconds / len(cases), 0.4))
        with closing(BurstClock(pair, seeding)) as clock:
            times = [self._time_case(pair, clock, runners, case, rule) for case in cases]
        if "compile" in request.options.baselines and self._compile_failure:
            pair.context.warn("no_compile_baseline", self._compile_failure)
        return times

    def generated_code(self, pair: ModelPair) -> list[str]:
        """Empty if torch.compile fails on the reference."""
        runner = self._compiled(pair.context.request)
        try:
            _get_ready(pair, runner, pair.case)
            return runner.ask(ReadCompiled())
        except (BaselineFailed, Rejected):
            self._runners.pop("compile").end()
            return []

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
        self, pair: ModelPair, clock: BurstClock, runners: dict[str, RunnerHandle], case: Case, rule: StoppingRule
    ) -> CaseTimes:
        """Building, compiling and the floors need no device of their own."""
        try:
            pair.start(case)
            for runner in runners.values():
                _get_ready(pair, runner, case)
            if case.name not in self._floors:
                self._floors[case.name] = find_floors(pair)
            supply = CallSupply(pair, case, self._calls_taken.get(case.name, 0))
            with self._worker.access.timing():
                self._worker.tell(StageReached(stage="time"))
                times = CaseTimer(pair, clock, runners, case, supply).run(rule, self._time_launch(pair))
                self._worker.tell(StageReached(stage="check"))
            supply.finish()
            self._calls_taken[case.name] = supply.calls_taken
        except BaselineFailed as failure:
            if failure.runner.role != "compile":
                raise
            self._compile_failure = str(failure)
            runners.pop("compile").end()
            return self._time_case(pair, clock, runners, case, rule)
        return replace(times, floors=self._floors[case.name])

    def _time_launch(self, pair: ModelPair) -> float:
        if self._launch_seconds is None:
            self._launch_seconds = self._runners["eager"].ask(TimeLaunch()) if pair.context.device.type == "cuda" else 0
        return self._launch_seconds or 0.0


def _get_ready(pair: ModelPair, runner: RunnerHandle, case: Case) -> None:
    """A baseline's outputs are not compared, so the weights of an earlier attempt will do. Its state will not."""
    with _blamed_on(runner):
        if pair.stateful or runner.built_for != case.init:
            runner.ask(BuildModel(init=case.init, seed=pair.context.weight_seed))
            runner.built_for = case.init
        if runner.role == "compile":
            # In a timed call, its compilers would be kept to the one core that launches.
            call = pair.context.new_call(case, "compiling")
            pair.context.calls.call(runner, call, pair.memory.output_bytes, "plain", copy_inputs=pair.stateful)


@contextmanager
def _blamed_on(runner: RunnerHandle) -> Iterator[None]:
    try:
        yield
    except Rejected as rejection:
        raise BaselineFailed(runner, rejection) from None
