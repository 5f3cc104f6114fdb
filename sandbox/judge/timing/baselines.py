"""The runners that hold the reference, eager and compiled. They stay warm from one attempt to the next."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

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
from ...runtime.quiet import QuietWatch
from ..context import AttemptContext
from ..faults import Rejected
from ..pair import ModelPair
from ..runners import RunnerHandle, WorkerChannel
from .bursts import BurstClock
from .floors import Floors, find_floors
from .sizing import BurstSizer
from .statistics import StoppingRule
from .supply import CallSupply
from .timer import CaseTimer, CaseTimes
from .turns import BaselineFailed, EmptyBursts, Turns

_COMPILE_SECONDS = 600
_RULES = {"cuda": StoppingRule(margin=0.01, tie_patience=12, clear_patience=0.2), "cpu": StoppingRule(margin=0.03)}
"""A narrower margin would add little: the variation between processes is about as large."""
_USUAL_ROUNDS, _USUAL_GATED_ROUNDS = 10, 6


@dataclass
class _CaseHistory:
    """What one attempt's timing leaves to the next. None of it depends on a candidate's word."""

    floors: Floors
    most_calls: float = 1
    arena_bytes: int = 0
    empty_bursts: EmptyBursts = field(default_factory=EmptyBursts)


class Baselines:
    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._runners: dict[RunnerRole, RunnerHandle] = {}
        self._starting: RunnerHandle | None = None
        self._compile_failure: str | None = None
        self._histories: dict[str, _CaseHistory] = {}
        self._quiet = QuietWatch()
        self._launch_seconds: float | None = None

    def forget_the_dead(self) -> None:
        self._runners = {role: runner for role, runner in self._runners.items() if runner.alive}

    def start_eager(self, request: JudgeRequest) -> None:
        """Returns at once, so that the runner starts while the judge gets ready."""
        if "eager" not in self._runners:
            self._starting = self._runners["eager"] = self._worker.open_runner("eager", request.staged)

    def eager(self, request: JudgeRequest) -> RunnerHandle:
        self.start_eager(request)
        if self._starting:
            self._starting.await_start()
            self._starting = None
        self._runners["eager"].allow(max(4 * request.options.timeout, _COMPILE_SECONDS))
        return self._runners["eager"]

    @contextmanager
    def drawing_weights(self, context: AttemptContext, timed: list[Case]) -> Iterator[None]:
        """Has the eager baseline rebuild its model while the candidate builds its own.

        A large model is freed between attempts.
        """
        eager = self.eager(context.request) if "eager" in self._runners else None
        if not timed or eager is None or eager.built_for is not None:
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
        runners = {"eager": self.eager(request)}
        if "compile" in request.options.baselines and not self._compile_failure:
            runners["compile"] = self._compiled(request)
        rule = replace(_RULES[request.staged.device], seconds=max(StoppingRule.seconds / len(cases), 0.4))
        with closing(BurstClock(pair, seeding, self._quiet)) as clock:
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
        try:
            pair.start(case)
            for runner in runners.values():
                _get_ready(pair, runner, case)
            if case.name not in self._histories:
                self._histories[case.name] = _CaseHistory(find_floors(pair))
            supply = CallSupply(pair, case)
            timer = _rehearsed(pair, clock, runners, supply, self._histories[case.name])
            with self._worker.access.timing():
                self._worker.tell(StageReached(stage="time"))
                times = timer.run(rule, self._time_launch(pair))
                self._worker.tell(StageReached(stage="check"))
            supply.finish()
        except BaselineFailed as failure:
            if failure.runner.role != "compile":
                raise
            self._compile_failure = str(failure)
            runners.pop("compile").end()
            return self._time_case(pair, clock, runners, case, rule)
        return replace(times, floors=self._histories[case.name].floors)

    def _time_launch(self, pair: ModelPair) -> float:
        if self._launch_seconds is None:
            self._launch_seconds = self._runners["eager"].ask(TimeLaunch()) if pair.context.device.type == "cuda" else 0
            self._runners["eager"].freeze()
        return self._launch_seconds or 0.0


def _rehearsed(
    pair: ModelPair, clock: BurstClock, runners: dict[str, RunnerHandle], supply: CallSupply, history: _CaseHistory
) -> CaseTimer:
    """Sizes and rehearses the bursts: all that can be done while other attempts share the GPU."""
    calls, device = pair.context.calls, pair.context.device.type
    # Beside other work, drawing can only seem slower than it is.
    history.most_calls = max(history.most_calls, supply.most_in_a_burst())
    turns = Turns(pair, clock, runners, supply, history.empty_bursts)
    sizer = BurstSizer(turns, device, history.most_calls)
    calls.least_arena_bytes = history.arena_bytes
    sizer.rehearse()
    history.arena_bytes, calls.least_arena_bytes = calls.arena_bytes, 0
    if device == "cuda":
        gated_size = sizer.behind_gate(turns.ours)
        supply.draw_ahead(_USUAL_ROUNDS * turns.ours.burst_size + _USUAL_GATED_ROUNDS * gated_size, gated_size)
    return CaseTimer(pair.context, pair.case, turns, sizer)


def _get_ready(pair: ModelPair, runner: RunnerHandle, case: Case) -> None:
    """Builds a baseline's model if it needs one.

    Its outputs are not compared, so an earlier attempt's weights will do, but not its state.
    """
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
