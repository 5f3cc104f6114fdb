"""The stages of one attempt, in order, on a judge that stays warm for its problem."""

import gc
from contextlib import suppress
from dataclasses import replace

import torch

from ...problems.task import Case, Task
from ..ipc.messages import JudgeRequest, RunnerRole
from ..runtime.heap import release_free_memory
from ..runtime.torch_setup import open_device, open_task
from ..verdict import KernelTime, ProblemReport, Verdict
from .audit import ProblemTraits, audit_problem
from .calls import Bench
from .checks.cases import check_cases, check_under_watch
from .checks.domain import probe_domain
from .checks.random_shapes import check_random_shapes
from .checks.under_tools import sanitize, with_counters
from .faults import Rejected, problem_code
from .pair import ModelPair
from .runners import RunnerHandle, WorkerChannel
from .spare import Spare
from .timing.floors import ComputeFloor, compute_floor
from .timing.report import custom_share, timed_verdict
from .timing.statistics import StoppingRule
from .timing.timer import BaselineFailed, CaseTimer, CaseTimes, build_baseline

_COMPILE_SECONDS = 600
_RULES = {"cuda": StoppingRule(margin=0.01, tie_patience=12, clear_patience=0.5), "cpu": StoppingRule(margin=0.03)}
"""A narrower margin would add little: the variation between processes is about as large."""


class Session:
    def __init__(self, worker: WorkerChannel) -> None:
        self._worker = worker
        self._task: Task | None = None
        self._traits: ProblemTraits | None = None
        self._baselines: dict[RunnerRole, RunnerHandle] = {}
        self._compile_failure: str | None = None
        self._compute_floors: dict[str, ComputeFloor] = {}
        self._spare = Spare(worker)
        self._visits = 0

    def judge(self, request: JudgeRequest) -> Verdict:
        spare = self._spare.take()
        # Started first, so that its CUDA context is made while the judge gets ready.
        candidate = spare or self._worker.open_runner("candidate", request.staged)
        bench, traits = self._prepare(request)
        try:
            if not spare:
                _await_start(candidate)
            candidate.allow(request.options.timeout)
            verdict = self._run_stages(bench, traits, traits.pair(bench, candidate))
        except Rejected as rejection:
            verdict = rejection.verdict
            if request.options.sanitize and verdict.code == "illegal_memory_access":
                verdict = self._explained_by_sanitizer(bench, traits, verdict)
        finally:
            bench.close()
        self._expect_more(request)
        candidate.end()
        return verdict.model_copy(update={"warnings": [*traits.warnings, *bench.warnings.values()]})

    def describe(self, request: JudgeRequest) -> ProblemReport:
        bench, traits = self._prepare(request)
        try:
            # The profiler slows a process for good, so this baseline is not kept for timing.
            pair = traits.pair(bench, self._baselines.pop("eager"))
            pair.start(bench.task.cases[0])
            pair.check(bench.new_call(pair.case, "profile"))
            kernels = _profile(pair, pair.case) or []
            pair.runner.end()
        finally:
            bench.close()
        return ProblemReport(
            warnings=traits.warnings,
            cases=[case.name for case in bench.task.cases],
            inputs=traits.inputs,
            outputs=traits.outputs,
            stateful=traits.stateful,
            tf32=traits.tf32,
            rng=("distribution" if traits.by_distribution else "stream") if traits.stochastic else None,
            draws=traits.draws[:200],
            kernels=kernels,
        )

    def rest(self) -> bool:
        """Between attempts, hold no more memory than is needed to stay warm. Returns whether it can judge again."""
        for runner in self._baselines.values():
            with suppress(Rejected):
                if runner.alive:
                    runner.built_for = runner.built_for if runner.ask("rest") else None
                    runner.freeze()
        gc.collect()
        release_free_memory()
        self._spare.settle()
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True

    def _expect_more(self, request: JudgeRequest) -> None:
        """A problem that has come twice is likely to come again."""
        if self._visits > 1:
            self._spare.start(request.staged)

    def _prepare(self, request: JudgeRequest) -> tuple[Bench, ProblemTraits]:
        self._visits += 1
        self._baselines = {role: runner for role, runner in self._baselines.items() if runner.alive}
        fresh = None if "eager" in self._baselines else self._worker.open_runner("eager", request.staged)
        device = open_device(request.staged.device)
        if self._task is None:
            with problem_code(request.staged.folder):
                self._task = open_task(request.staged, device)
        if fresh:
            _await_start(fresh)
            self._baselines["eager"] = fresh
        self._baselines["eager"].allow(max(4 * request.options.timeout, _COMPILE_SECONDS))
        bench = Bench(request, self._task, device, self._worker)
        self._traits = self._traits or audit_problem(bench, self._baselines["eager"])
        # A replay must get the same seeds, whether or not this visit ran the audit.
        bench.rewind_seeds()
        return bench, self._traits

    def _run_stages(self, bench: Bench, traits: ProblemTraits, pair: ModelPair) -> Verdict:
        options, cases = bench.request.options, bench.task.cases
        timed_cases = [case for case in cases if case.weight > 0]
        pair.runner.ask("load", source=bench.request.source)
        checked = check_cases(pair, traits)
        checked += check_random_shapes(pair)
        times = [] if options.stop_after or not timed_cases else self._time(pair, timed_cases)
        self._worker.tell("stage", stage="check")
        self._expect_more(bench.request)
        # Watching and profiling disturb a process, so they follow the timing.
        profiles = {}
        for case in cases:
            pair.start(case)
            check_under_watch(pair, traits)
            if case in (timed_cases or cases[:1]):
                profiles[case.name] = _profile(pair, case)
        share = _rule_on_kernels(bench, profiles)
        if pair.oracle.fp64_refusal:
            reason = pair.oracle.fp64_refusal
            bench.warn("no_fp64", f"It was compared with the native reference, as the fp64 run failed: {reason}.")
        if pair.ill_conditioned:
            bench.warn("ill_conditioned", pair.ill_conditioned)
        if options.sanitize:
            sanitize(bench, traits, cases[0])
        if options.counters:
            name, case = next((case.name, case) for case in cases if case.name in profiles)
            profiles[name] = with_counters(bench, traits, case, profiles[name] or [])
        errors = list(pair.worst.values())[:32]
        pair.start(cases[0])
        # Out of its range the reference may trip an assertion on the GPU. The verdict stands, and this judge retires.
        with suppress(torch.OutOfMemoryError, torch.AcceleratorError):
            probe_domain(pair)
        untimed = Verdict(status="correct", feedback="Correct. It was not timed.")
        verdict = timed_verdict(bench, times, profiles) if times else untimed
        found = {"errors": errors, "custom_share": share, "checked_inputs": checked}
        return verdict.model_copy(update=found)

    def _time(self, pair: ModelPair, cases: list[Case]) -> list[CaseTimes]:
        self._worker.tell("stage", stage="time")
        request = pair.bench.request
        baselines = {"eager": self._baselines["eager"]}
        if "compile" in request.options.baselines and not self._compile_failure:
            if "compile" not in self._baselines:
                self._baselines["compile"] = self._worker.open_runner("compile", request.staged)
                _await_start(self._baselines["compile"])
            baselines["compile"] = self._baselines["compile"]
            baselines["compile"].allow(_COMPILE_SECONDS)
            self._worker.tell("patience", seconds=_COMPILE_SECONDS)
        rule = replace(_RULES[request.staged.device], seconds=max(StoppingRule.seconds / len(cases), 0.4))
        times = [self._race(pair, baselines, case, rule) for case in cases]
        if "compile" in request.options.baselines and self._compile_failure:
            pair.bench.warn("no_compile_baseline", self._compile_failure)
        return times

    def _race(self, pair: ModelPair, baselines: dict[str, RunnerHandle], case: Case, rule: StoppingRule) -> CaseTimes:
        try:
            for runner in baselines.values():
                build_baseline(pair, runner, case)
            times = CaseTimer(pair, baselines, case).run(rule)
        except BaselineFailed as failure:
            if failure.runner.role != "compile":
                raise
            self._compile_failure = str(failure)
            baselines.pop("compile").end()
            return self._race(pair, baselines, case, rule)
        if case.name not in self._compute_floors:
            self._compute_floors[case.name] = compute_floor(pair)
        return replace(times, compute_floor=self._compute_floors[case.name])

    def _explained_by_sanitizer(self, bench: Bench, traits: ProblemTraits, verdict: Verdict) -> Verdict:
        try:
            sanitize(bench, traits, bench.task.cases[0])
        except Rejected as rejection:
            return verdict.model_copy(update={"feedback": rejection.verdict.feedback})
        return verdict


def _await_start(runner: RunnerHandle) -> None:
    try:
        runner.receive()
    except Rejected as rejection:
        raise RuntimeError(f"A runner could not start. {rejection.verdict.feedback}") from None


def _profile(pair: ModelPair, case: Case) -> list[KernelTime] | None:
    return pair.check(pair.bench.new_call(case, "profile"), "profiled").kernels


def _rule_on_kernels(bench: Bench, profiles: dict[str, list[KernelTime] | None]) -> float | None:
    share = custom_share([kernel for kernels in profiles.values() for kernel in kernels or []])
    if bench.device.type == "cuda" and not any(profiles.values()):
        bench.warn("no_profile", "No kernel was seen to run, or the profiler is not available here.")
        share = None
    if not share and bench.request.options.require_custom_kernel:
        message = "It is correct, but runs no kernel of its own, and one is required. Look for a silent fallback."
        raise Rejected("invalid", "no_custom_kernel", message)
    if share == 0:
        bench.warn("no_custom_kernel", "It runs no kernel of its own: all the work is done by torch or its libraries.")
    elif share and (plain := [name for name, kernels in profiles.items() if not custom_share(kernels)]):
        bench.warn("torch_fallback", f"It runs no kernel of its own for {'; '.join(plain)}.")
    return share
