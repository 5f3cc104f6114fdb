"""The stages of one attempt, in order. A stage rejects the candidate, warns of it, or adds to what is known."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...problems.task import Case
from ..ipc.messages import LoadCandidate
from ..times import KernelTime
from ..verdict import Verdict
from .audit import ProblemTraits
from .checks.cases import check_cases, check_under_watch
from .checks.probes import probe_cases
from .checks.random_shapes import check_random_shapes
from .checks.under_tools import sanitize, with_counters
from .coverage import CoverageLog
from .faults import Rejected
from .pair import ModelPair
from .timing.baselines import Baselines
from .timing.report import custom_share, timed_verdict
from .timing.statistics import typical_seconds
from .timing.timer import CaseTimes


@dataclass
class Trial:
    """One candidate on its way through the stages."""

    pair: ModelPair
    traits: ProblemTraits
    baselines: Baselines
    after_timing: Callable[[], None]
    checked_inputs: list[list[str]] = field(default_factory=list)
    times: list[CaseTimes] = field(default_factory=list)
    profiles: dict[str, list[KernelTime] | None] = field(default_factory=dict)
    custom_share: float | None = None
    verdict: Verdict | None = None

    def __post_init__(self) -> None:
        self.context = self.pair.context
        self.coverage = CoverageLog(self.pair)
        self.options = self.context.request.options
        self.cases = self.context.task.cases
        self.timed_cases: list[Case] = [case for case in self.cases if case.weight > 0]


def _load(trial: Trial) -> None:
    trial.pair.runner.ask(LoadCandidate(source=trial.context.request.source or ""))


def _draw_weights(trial: Trial) -> None:
    with trial.baselines.drawing_weights(trial.context, [] if trial.options.stop_after else trial.timed_cases):
        trial.pair.draw_weights(trial.cases[0])


def _check(trial: Trial) -> None:
    trial.checked_inputs = check_cases(trial.pair, trial.traits, trial.coverage)
    trial.checked_inputs += check_random_shapes(trial.pair, trial.coverage)


def _time(trial: Trial) -> None:
    if trial.timed_cases and not trial.options.stop_after:
        trial.times = trial.baselines.time(trial.pair, trial.timed_cases, trial.traits.seeding)
    trial.after_timing()


def _watch_and_profile(trial: Trial) -> None:
    for case in trial.cases:
        trial.pair.start(case)
        check_under_watch(trial.pair, trial.traits)
        if case in (trial.timed_cases or trial.cases[:1]):
            trial.profiles[case.name] = _undisturbed_profile(trial, case)


def _undisturbed_profile(trial: Trial, case: Case) -> list[KernelTime] | None:
    """A kernel that other attempts interrupt seems to take their time too."""
    kernels, access = profile_call(trial.pair), trial.context.worker.access
    ours = next((times.contestants["candidate"] for times in trial.times if times.case == case), None)
    if not (ours and kernels and access.is_shared):
        return kernels
    if sum(kernel.total_us for kernel in kernels) < 1.05e6 * typical_seconds(ours.device_turns or ours.turns) + 20:
        return kernels
    with access.timing():
        return profile_call(trial.pair)


def _look_for_own_kernels(trial: Trial) -> None:
    context, profiles = trial.context, trial.profiles
    share = custom_share([kernel for kernels in profiles.values() for kernel in kernels or []])
    if context.device.type == "cuda" and not any(profiles.values()):
        context.warn("no_profile", "No kernel was seen to run, or the profiler is not available here.")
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
    trial.custom_share = share


def _run_tools(trial: Trial) -> None:
    if trial.options.sanitize:
        sanitize(trial.context, trial.traits, trial.cases[0])
    if trial.options.counters or _is_worth_counting(trial):
        trial.context.worker.access.hold("alone")
        case = next(case for case in trial.cases if case.name in trial.profiles)
        trial.profiles[case.name] = with_counters(trial.context, trial.traits, case, trial.profiles[case.name] or [])
        # Nobody asked, so their absence is no news. Nor is it worth another ten seconds.
        if not trial.options.counters and trial.context.warnings.pop("no_counters", None):
            trial.context.worker.can_count = False


def _is_worth_counting(trial: Trial) -> bool:
    context, best = trial.context, trial.options.counters_above
    if best is None or not (trial.times and trial.custom_share and context.device.type == "cuda"):
        return False
    if not (context.request.can_count and context.worker.can_count):
        return False
    found = timed_verdict(context, trial.times, trial.profiles).model_copy(update={"options": trial.options})
    return found.ranked_speedup is not None and found.ranked_speedup.low > best


def _conclude(trial: Trial) -> None:
    context, contract = trial.context, trial.pair.contract
    if contract.weaker_truth:
        context.warn("no_fp64", contract.weaker_truth)
    if contract.ill_conditioned:
        context.warn("ill_conditioned", contract.ill_conditioned)
    untimed = Verdict(status="correct", feedback="Correct. It was not timed.")
    verdict = timed_verdict(context, trial.times, trial.profiles) if trial.times else untimed
    found = {"errors": [*contract.worst.values()][:32], "custom_share": trial.custom_share}
    trial.verdict = verdict.model_copy(update=found | {"checked_inputs": trial.checked_inputs})


def _probe(trial: Trial) -> None:
    assert trial.verdict
    probe_cases(trial.pair, trial.coverage)
    found = {"coverage": trial.coverage.findings, "verified": trial.coverage.verified}
    trial.verdict = trial.verdict.model_copy(update=found)


def _refuse_for_warnings(trial: Trial) -> None:
    for code in trial.options.refuse_warnings:
        if warning := trial.context.warnings.pop(code, None):
            raise Rejected("incorrect", code, f"{warning.message} Here, that is not allowed.")


STAGES: list[Callable[[Trial], None]] = [
    _load,
    _draw_weights,
    _check,
    _time,  # Before watching and profiling, which slow a process for good.
    _watch_and_profile,
    _look_for_own_kernels,
    _run_tools,
    _conclude,
    _probe,  # Leaves what the problem declares, so it only warns.
    _refuse_for_warnings,
]


def run_stages(trial: Trial) -> Verdict:
    """Raises `Rejected` at the first fault."""
    for stage in STAGES:
        stage(trial)
    assert trial.verdict
    return trial.verdict


def profile_call(pair: ModelPair) -> list[KernelTime] | None:
    return pair.check(pair.context.new_call(pair.case, "profile"), "profiled").kernels
