"""Turns the times and profiles of a correct candidate into its verdict."""

import math
from statistics import median

from ...verdict import CaseResult, KernelTime, Speedup, Timing, Verdict
from ..context import AttemptContext
from .statistics import Estimate, combine, estimate, process_noise, to_speedup, typical_seconds
from .timer import CaseTimes

_BASELINE_NAMES = {"eager": "eager", "compile": "torch.compile"}


def custom_share(kernels: list[KernelTime] | None) -> float | None:
    if kernels is None:
        return None
    total = sum(kernel.total_us for kernel in kernels)
    return sum(kernel.total_us for kernel in kernels if kernel.custom) / total if total > 0 else 0.0


def timed_verdict(
    context: AttemptContext, timed: list[CaseTimes], profiles: dict[str, list[KernelTime] | None]
) -> Verdict:
    cases = [_case_result(context, times, profiles.get(times.case.name)) for times in timed]
    names = [name for name in _BASELINE_NAMES if all(name in case.speedup for case in cases)]
    speedup = {name: _overall_speedup(context, timed, name) for name in names}
    time_us = _overall_time(context, [(case.weight, case.times["candidate"].median_us) for case in cases])
    _warn_of_cases(context, cases)
    if any(_estimate(times, name).disturbed for times in timed for name in names):
        context.warn(
            "cpu_shared", "Other processes kept taking the cores, so the times are rough and the interval wide."
        )
    lines = [f"Correct, in {microseconds(time_us)} a call."]
    lines += [f"Against {_BASELINE_NAMES[name]}: {speedup_text(speedup[name])}." for name in names]
    if len(cases) > 1:
        lines += [
            f"  {case.name}: {microseconds(case.times['candidate'].median_us)}, {case.speedup['eager'].ratio:.3g}x"
            for case in cases
        ]
    return Verdict(status="correct", feedback="\n".join(lines), speedup=speedup, time_us=time_us, cases=cases)


def microseconds(value: float) -> str:
    return f"{value:,.0f} us" if value >= 100 else f"{value:.3g} us"


def speedup_text(speedup: Speedup) -> str:
    meaning = "faster" if speedup.is_gain else "slower" if speedup.high < 1 else "no clear difference"
    digits = 0 if speedup.ratio >= 100 else 2 if speedup.ratio >= 0.1 else 4
    return (
        f"{speedup.ratio:.{digits}f}x (95% interval {speedup.low:.{digits}f} to {speedup.high:.{digits}f}), {meaning}"
    )


def _estimate(times: CaseTimes, baseline: str) -> Estimate:
    return estimate(times.contestants[baseline].turns, times.contestants["candidate"].turns)


def _noise(context: AttemptContext, timed: list[CaseTimes], baseline: str) -> float:
    sides = [times.contestants[name] for times in timed for name in ("candidate", baseline)]
    shares = [median(turn.host_share for turn in side.turns) for side in sides]
    return process_noise(context.device.type, max(shares))


def _case_result(context: AttemptContext, times: CaseTimes, kernels: list[KernelTime] | None) -> CaseResult:
    timings = {
        name: Timing(
            median_us=typical_seconds(contestant.turns) * 1e6,
            calls=len(contestant.turns) * contestant.batch_size,
            samples_us=[round(turn.seconds * 1e6, 3) for turn in contestant.turns],
        )
        for name, contestant in times.contestants.items()
    }
    baselines = [name for name in timings if name != "candidate"]
    bandwidth = context.request.environment.bandwidth_gbps
    return CaseResult(
        name=times.case.name,
        weight=times.case.weight,
        times=timings,
        speedup={name: to_speedup(_estimate(times, name), _noise(context, [times], name)) for name in baselines},
        confirmable_us=times.confirmable_seconds * 1e6,
        floor_us=times.bytes_moved / bandwidth / 1e3 if bandwidth else None,
        compute_floor_us=times.compute_floor.seconds and times.compute_floor.seconds * 1e6,
        floor_needs_tensor_cores=times.compute_floor.needs_tensor_cores,
        kernels=kernels or [],
        custom_share=custom_share(kernels),
    )


def _overall_speedup(context: AttemptContext, timed: list[CaseTimes], baseline: str) -> Speedup:
    estimates, weights = [_estimate(times, baseline) for times in timed], [times.case.weight for times in timed]
    if context.task.ranking == "mean":
        weights = [times.case.weight * typical_seconds(times.contestants["candidate"].turns) for times in timed]
        ratio = sum(weight * math.exp(one.centre) for weight, one in zip(weights, estimates, strict=True)) / sum(
            weights
        )
        overall = Estimate(math.log(ratio), combine(estimates, weights).margin)
    else:
        overall = combine(estimates, weights)
    return to_speedup(overall, _noise(context, timed, baseline))


def _overall_time(context: AttemptContext, weighted: list[tuple[float, float]]) -> float:
    total = sum(weight for weight, _ in weighted)
    if context.task.ranking == "mean":
        return sum(weight * time for weight, time in weighted) / total
    return math.exp(sum(weight * math.log(time) for weight, time in weighted) / total)


def _warn_of_cases(context: AttemptContext, cases: list[CaseResult]) -> None:
    if len(cases) > 1 and (slower := [case for case in cases if case.speedup["eager"].high < 1]):
        listed = "; ".join(f"{case.name} ({case.speedup['eager'].ratio:.2g}x)" for case in slower)
        context.warn("slower_shape", f"It is slower than eager for {listed}.")
    for case in cases:
        # The reference itself may beat the floor, by reading only a part of its input.
        if case.floor_us and case.times["candidate"].median_us < case.floor_us < case.times["eager"].median_us:
            context.warn(
                "below_bandwidth_floor",
                f"It takes less than the {microseconds(case.floor_us)} that this GPU needs to read the inputs and "
                "write the outputs once. Make sure that it does all the work.",
            )
