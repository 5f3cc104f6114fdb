"""Turns the times and profiles of a correct candidate into its verdict."""

import math
from dataclasses import replace
from statistics import fmean, median

from ...times import CaseResult, KernelTime, Speedup, Timing
from ...verdict import Verdict
from ..context import AttemptContext
from .statistics import Estimate, combine, device_noise, estimate, process_noise, to_speedup, typical_seconds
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
    timed = [replace(times, kernels=profiles.get(times.case.name)) for times in timed]
    cases = [_case_result(context, times) for times in timed]
    speedup, time_us = _overall(context, timed, on_device=False)
    device_speedup, device_us = _overall(context, timed, on_device=True)
    assert time_us is not None
    _warn_of_cases(context, cases)
    if any(_estimate(times, name, on_device=False).disturbed for times in timed for name in speedup):
        context.warn(
            "cpu_shared",
            "Other processes kept taking the cores or the GPU, so the times are rough and the interval wide.",
        )
    lines = [f"Correct, in {microseconds(time_us)} a call."]
    lines += [f"Against {_BASELINE_NAMES[name]}: {speedup_text(ratio)}." for name, ratio in speedup.items()]
    lines += [f"On the device it takes {microseconds(device_us)}."] if device_us else []
    lines += [f"There, against {_BASELINE_NAMES[name]}: {speedup_text(x)}." for name, x in device_speedup.items()]
    if len(cases) > 1:
        lines += [
            f"  {case.name}: {microseconds(case.times['candidate'].median_us)}, {case.speedup['eager'].ratio:.3g}x"
            for case in cases
        ]
    elif device_us and cases[0].host_us:
        lines.append(_where_the_time_goes(cases[0], time_us, device_us))
    return Verdict(
        status="correct",
        feedback="\n".join(lines),
        speedup=speedup,
        time_us=time_us,
        device_speedup=device_speedup if "eager" in device_speedup else None,
        device_time_us=device_us,
        cases=cases,
    )


def _where_the_time_goes(case: CaseResult, time_us: float, device_us: float) -> str:
    launches, host_us = sum(kernel.launches for kernel in case.kernels), case.host_us or 0
    if device_us > max(host_us, time_us / 2):
        advice = "The device sets the pace: make the kernels faster."
    elif device_us > host_us:
        advice = "Host and device explain under half of a call, so others may be using them. Go by the device's time."
    else:
        advice = (
            "Launching sets the pace: " + ("fuse kernels, " * (launches > 1)) + "cut host code, or use a CUDA graph."
        )
    return f"The host takes {microseconds(host_us)} for {launches} launch{'es' * (launches != 1)}. {advice}"


def microseconds(value: float) -> str:
    return f"{value:,.0f} us" if value >= 100 else f"{value:.3g} us"


def speedup_text(speedup: Speedup) -> str:
    meaning = "faster" if speedup.is_gain else "slower" if speedup.high < 1 else "no clear difference"
    meaning = "too noisy to tell" if speedup.too_noisy else meaning
    digits = 0 if speedup.ratio >= 100 else 2 if speedup.ratio >= 0.1 else 4
    return (
        f"{speedup.ratio:.{digits}f}x (95% interval {speedup.low:.{digits}f} to {speedup.high:.{digits}f}), {meaning}"
    )


def _estimate(times: CaseTimes, baseline: str, *, on_device: bool) -> Estimate:
    return estimate(times.turns(baseline, on_device=on_device), times.turns("candidate", on_device=on_device))


def _noise(context: AttemptContext, timed: list[CaseTimes], baseline: str) -> float:
    def host_share(times: CaseTimes, name: str) -> float:
        call, device = (times.turns(name, on_device=on_device) for on_device in (False, True))
        return max(1 - typical_seconds(device) / typical_seconds(call), 0) if device else 1

    shares = [host_share(times, name) for times in timed for name in ("candidate", baseline)]
    return process_noise(context.device.type, max(shares))


def _device_noise(timed: list[CaseTimes], baseline: str) -> float:
    """Where a baseline's launches are not known, the candidate's stand for them."""

    def noise_of(times: CaseTimes) -> float:
        ours = max(sum(kernel.launches for kernel in times.kernels or []), 1)
        launches = {"candidate": ours, baseline: (baseline == "eager" and times.floors.operators) or ours}
        return device_noise(*(typical_seconds(times.turns(side, on_device=True)) / launches[side] for side in launches))

    return max(map(noise_of, timed))


def _timing(times: CaseTimes, name: str, *, on_device: bool) -> Timing:
    turns, measured = times.turns(name, on_device=on_device), times.measured(name, on_device=on_device)
    return Timing(
        median_us=typical_seconds(turns) * 1e6,
        calls=len(turns) * times.contestants[name].calls_in_burst(on_device),
        samples_us=[round(turn.seconds * 1e6, 3) for turn in turns],
        marked_us=[round(turn.seconds * 1e6, 3) for turn in measured],
        outer_us=[round((turn.seconds + turn.unclaimed) * 1e6, 3) for turn in measured],
        waiting_shares=[round(turn.waiting_share, 3) for turn in measured],
    )


def _case_result(context: AttemptContext, times: CaseTimes) -> CaseResult:
    ours, floors, bandwidth = times.contestants["candidate"], times.floors, context.request.environment.bandwidth_gbps
    queued = [name for name in times.contestants if times.turns(name, on_device=True)]
    moved = floors.bytes_moved(ours.device_burst_size or ours.burst_size)
    return CaseResult(
        name=times.case.name,
        weight=times.case.weight,
        times={name: _timing(times, name, on_device=False) for name in times.contestants},
        speedup=_overall(context, [times], on_device=False)[0],
        device_times={name: _timing(times, name, on_device=True) for name in queued},
        device_speedup=_overall(context, [times], on_device=True)[0],
        host_us=median(ours.host_seconds) * 1e6 if ours.host_seconds else None,
        confirmable_us=times.confirmable_seconds * 1e6,
        floor_us=moved / bandwidth / 1e3 if bandwidth and moved else None,
        compute_floor_us=floors.compute_seconds and floors.compute_seconds * 1e6,
        floor_needs_tensor_cores=floors.needs_tensor_cores,
        kernels=times.kernels or [],
        custom_share=custom_share(times.kernels),
    )


def _overall(
    context: AttemptContext, timed: list[CaseTimes], *, on_device: bool
) -> tuple[dict[str, Speedup], float | None]:
    """The speed-ups, and the candidate's microseconds, as far as every case has them."""
    names = [x for x in ("candidate", *_BASELINE_NAMES) if all(times.turns(x, on_device=on_device) for times in timed)]
    if "candidate" not in names:
        return {}, None
    weights = [times.case.weight for times in timed]
    seconds = [typical_seconds(times.turns("candidate", on_device=on_device)) for times in timed]
    by_mean, speedups = context.task.ranking == "mean", {}
    for name in names[1:]:
        estimates = [_estimate(times, name, on_device=on_device) for times in timed]
        overall = combine(estimates, weights)
        if by_mean:
            shares = [weight * time for weight, time in zip(weights, seconds, strict=True)]
            ratio = fmean([math.exp(one.centre) for one in estimates], shares)
            overall = replace(combine(estimates, shares), centre=math.log(ratio))
        noise = _device_noise(timed, name) if on_device else _noise(context, timed, name)
        speedups[name] = to_speedup(overall, noise)
    return speedups, 1e6 * (fmean(seconds, weights) if by_mean else math.exp(fmean([*map(math.log, seconds)], weights)))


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
                "weights and write the outputs once. Make sure that it does all the work.",
            )
