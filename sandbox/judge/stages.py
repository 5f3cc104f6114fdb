"""The stages of one attempt, in order. A stage rejects the candidate, or returns what it found. Any may warn."""

from collections.abc import Callable
from dataclasses import dataclass

from ...problems.findings import OutputError
from ...problems.task import Case
from ..ipc.messages import LoadCandidate
from ..options import Options
from ..times import KernelTime
from ..verdict import Notice, Verdict
from .audit import ProblemTraits
from .checks.cases import check_cases, check_under_watch
from .checks.probes import probe_cases
from .checks.random_shapes import check_random_shapes
from .checks.under_tools import sanitize, with_counters
from .context import AttemptContext
from .coverage import CoverageLog
from .faults import Rejected
from .pair import ModelPair
from .timing.baselines import Baselines
from .timing.report import custom_share, timed_verdict
from .timing.statistics import typical_seconds
from .timing.timer import CaseTimes

Profiles = dict[str, list[KernelTime] | None]
"""By case."""
_UNTIMED = Verdict(status="correct", feedback="Correct. It was not timed.")


@dataclass(frozen=True)
class Trial:
    """One candidate, and what it is judged with."""

    pair: ModelPair
    traits: ProblemTraits
    baselines: Baselines
    after_timing: Callable[[], None]

    @property
    def context(self) -> AttemptContext:
        return self.pair.context

    @property
    def options(self) -> Options:
        return self.context.request.options

    @property
    def cases(self) -> list[Case]:
        return self.context.task.cases

    @property
    def timed_cases(self) -> list[Case]:
        return [case for case in self.cases if case.weight > 0]


def run_stages(trial: Trial) -> Verdict:
    """Loads, checks, times, profiles and probes a candidate. Raises `Rejected` at the first fault."""
    coverage = CoverageLog(trial.pair)
    _load(trial)
    checked_inputs = check_cases(trial.pair, trial.traits, coverage) + check_random_shapes(trial.pair, coverage)
    times = _time(trial)  # Before watching and profiling, which slow a process for good.
    profiles = _watch_and_profile(trial, times)
    own_share = _share_of_own_kernels(trial, profiles)
    if trial.options.sanitize:
        sanitize(trial.context, trial.traits, trial.cases[0])
    if trial.options.counters or (own_share and _is_worth_counting(trial, times, profiles)):
        profiles = _with_counters(trial, profiles)
    errors = _accuracy(trial)  # Before the probes, which leave what the problem declares.
    probe_cases(trial.pair, coverage)
    _refuse_for_warnings(trial)
    timing = timed_verdict(trial.context, times, profiles) if times else _UNTIMED
    return Verdict(
        **{name: getattr(timing, name) for name in timing.model_fields_set},
        checked_inputs=checked_inputs,
        errors=errors,
        custom_share=own_share,
        coverage=coverage.findings,
        verified=coverage.verified,
        warnings=all_warnings(trial.traits, trial.context),
    )


def all_warnings(traits: ProblemTraits, context: AttemptContext) -> list[Notice]:
    return [*{notice.code: notice for notice in (*traits.warnings, *context.warnings.values())}.values()]


def _load(trial: Trial) -> None:
    trial.pair.runner.ask(LoadCandidate(source=trial.context.request.source or ""))
    with trial.baselines.drawing_weights(trial.context, [] if trial.options.stop_after else trial.timed_cases):
        trial.pair.draw_weights(trial.cases[0])


def _time(trial: Trial) -> list[CaseTimes]:
    is_timed = trial.timed_cases and not trial.options.stop_after
    times = trial.baselines.time(trial.pair, trial.timed_cases, trial.traits.seeding) if is_timed else []
    trial.after_timing()
    return times


def _watch_and_profile(trial: Trial, times: list[CaseTimes]) -> Profiles:
    profiles = {}
    for case in trial.cases:
        trial.pair.start(case)
        check_under_watch(trial.pair, trial.traits)
        if case in (trial.timed_cases or trial.cases[:1]):
            profiles[case.name] = _undisturbed_profile(trial, next((x for x in times if x.case == case), None))
    return profiles


def _undisturbed_profile(trial: Trial, times: CaseTimes | None) -> list[KernelTime] | None:
    """Profiles a call, and again alone if other attempts interrupted it and so lengthened its kernels."""
    kernels, access = profile_call(trial.pair), trial.context.worker.access
    ours = times.contestants["candidate"] if times else None
    if not (ours and kernels and access.is_shared):
        return kernels
    if sum(kernel.total_us for kernel in kernels) < 1.05e6 * typical_seconds(ours.device_turns or ours.turns) + 20:
        return kernels
    with access.timing():
        return profile_call(trial.pair)


def _share_of_own_kernels(trial: Trial, profiles: Profiles) -> float | None:
    context = trial.context
    share = custom_share([kernel for kernels in profiles.values() for kernel in kernels or []])
    if context.device.type == "cuda" and not any(profiles.values()):
        cause = "No kernel was seen to run, or the profiler is not available here."
        context.warn("no_profile", cause)
        if trial.options.require_custom_kernel:
            raise Rejected("invalid", "no_custom_kernel", f"It is correct, but must show a kernel of its own. {cause}")
        share = None
    if not share and trial.options.require_custom_kernel:
        message = "It is correct, but runs no kernel of its own, and one is required. Look for a silent fallback."
        raise Rejected("invalid", "no_custom_kernel", message)
    if share == 0:
        context.warn(
            "no_custom_kernel", "It runs no kernel of its own: all the work is done by torch or its libraries."
        )
    elif share and (plain := [name for name, kernels in profiles.items() if not custom_share(kernels)]):
        context.warn("torch_fallback", f"It runs no kernel of its own for {'; '.join(plain)}.")
    return share


def _with_counters(trial: Trial, profiles: Profiles) -> Profiles:
    trial.context.worker.access.hold("alone")
    case = next(case for case in trial.cases if case.name in profiles)
    counted = with_counters(trial.context, trial.traits, case, profiles[case.name] or [])
    # Nobody asked, so their absence is no news. Nor is it worth another ten seconds.
    if not trial.options.counters and trial.context.warnings.pop("no_counters", None):
        trial.context.worker.can_count = False
    return profiles | {case.name: counted}


def _is_worth_counting(trial: Trial, times: list[CaseTimes], profiles: Profiles) -> bool:
    context, best = trial.context, trial.options.counters_above
    if best is None or not (times and context.device.type == "cuda"):
        return False
    if not (context.request.can_count and context.worker.can_count):
        return False
    found = timed_verdict(context, times, profiles).model_copy(update={"options": trial.options})
    return found.ranked_speedup is not None and found.ranked_speedup.low > best


def _accuracy(trial: Trial) -> list[OutputError]:
    """The elements that came closest to their bounds. Warns where those bounds say less than usual."""
    context, contract = trial.context, trial.pair.contract
    if contract.weaker_truth:
        context.warn("no_fp64", contract.weaker_truth)
    if contract.ill_conditioned:
        context.warn("ill_conditioned", contract.ill_conditioned)
    return [*contract.worst.values()][:32]


def _refuse_for_warnings(trial: Trial) -> None:
    earned = {notice.code: notice for notice in all_warnings(trial.traits, trial.context)}
    for code in trial.options.refuse_warnings:
        if warning := earned.get(code):
            trial.context.warnings.pop(code, None)
            raise Rejected("incorrect", code, f"{warning.message} Here, that is not allowed.")


def profile_call(pair: ModelPair) -> list[KernelTime] | None:
    return pair.check(pair.context.new_call(pair.case, "profile"), "profiled").kernels
