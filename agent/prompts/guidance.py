"""Where a correct candidate's time goes, and what would shorten it."""

from ...sandbox.times import CaseResult, KernelTime
from ...sandbox.verdict import KernelResources, Verdict
from ..wording import time_text
from .limiters import counter_lines, limiter_line

MOST_CASES, MOST_KERNELS = 4, 8


def profile_lines(verdict: Verdict) -> list[str]:
    """The slowest few shapes, each with its kernels and its distance from the floor."""
    on_gpu = verdict.environment is not None and verdict.environment.device != "cpu"
    slowest = sorted(verdict.cases, key=lambda case: -case.weight * case.times["candidate"].median_us)[:MOST_CASES]
    lines = [line for case in slowest for line in _case_lines(case, on_gpu)]
    return lines + build_lines(verdict) + [limiter_line(case, on_gpu) for case in slowest[:1]]


def build_lines(verdict: Verdict) -> list[str]:
    """What the assembler says of each kernel. Those that spill come first."""
    resources = sorted(
        (kernel for build in verdict.builds for kernel in build.kernels), key=lambda x: not x.spill_bytes
    )
    notes = [f"The assembler notes: {note}" for build in verdict.builds for note in build.notes]
    return [*map(_resource_line, resources[:MOST_KERNELS]), *notes[:MOST_KERNELS]]


def kernel_lines(kernels: list[KernelTime]) -> list[str]:
    ranked = sorted(kernels, key=lambda kernel: -kernel.total_us)
    lines = [line for kernel in ranked[:MOST_KERNELS] for line in (_kernel_line(kernel), *counter_lines(kernel))]
    if rest := ranked[MOST_KERNELS:]:
        lines.append(f"- {len(rest)} more: {time_text(sum(kernel.total_us for kernel in rest))} in all")
    return lines


def comparison(verdict: Verdict, parent: Verdict) -> str:
    """How a verdict stands to its parent's."""
    if not (verdict.speedup and parent.speedup):
        return f"Its parent was {parent.status}, and this one is {verdict.status}."
    if verdict.environment and parent.environment and verdict.environment.hardware != parent.environment.hardware:
        return f"Its parent was timed on other hardware ({parent.environment.hardware}), so they are not compared."
    new, old, where = verdict.speedup["eager"], parent.speedup["eager"], ""
    by_device = (verdict.options and verdict.options.rank == "device") or new.meets(old)
    if by_device and verdict.device_speedup and parent.device_speedup:
        new, old, where = verdict.device_speedup["eager"], parent.device_speedup["eager"], " on the device"
    figures = f"{old.ratio:.2f}x to {new.ratio:.2f}x over eager{where}"
    if new.low > old.high:
        return f"{new.ratio / old.ratio:.2f} times faster than its parent: from {figures}."
    if new.high < old.low:
        return f"{old.ratio / new.ratio:.2f} times slower than its parent: from {figures}."
    return f"No different from its parent, within the noise: from {figures}."


def _case_lines(case: CaseResult, on_gpu: bool) -> list[str]:
    time = case.times["candidate"].median_us
    launches = sum(kernel.launches for kernel in case.kernels)
    counted = f", {launches} {'launch(es)' if on_gpu else 'operator call(s)'}" if case.kernels else ""
    lines = [f"Shape {case.name}: {time_text(time)} a call{counted}.", *kernel_lines(case.kernels)]
    busy = sum(kernel.total_us for kernel in case.kernels)
    if (on_device := case.device_times.get("candidate")) and case.host_us:
        lines.append(
            f"The host takes {time_text(case.host_us)} to launch, and the device {time_text(on_device.median_us)}."
        )
        time = on_device.median_us
    elif on_gpu and 0 < busy < 0.6 * time:
        lines.append(f"Kernels fill only {busy / time:.0%} of the call. The rest is launching and host code.")
    elif busy > 1.5 * time:
        lines.append("The profiler slowed these down, so go by their shares.")
    return lines + _floor_lines(case, time)


def _floor_lines(case: CaseResult, time: float) -> list[str]:
    lines, arithmetic = [], case.compute_floor_us or 0.0
    if time < 0.9 * arithmetic:
        lines.append(f"It avoids arithmetic that the reference does, which alone would take {time_text(arithmetic)}.")
        arithmetic = 0.0
    floors = {
        "reading the inputs and weights and writing the outputs": case.floor_us or 0.0,
        "arithmetic on tensor cores" if case.floor_needs_tensor_cores else "arithmetic": arithmetic,
    }
    bound, floor = max(floors.items(), key=lambda item: item[1])
    if time < 0.9 * floor:
        lines.append(f"It avoids traffic that the reference has, which alone would take {time_text(floor)}.")
    elif floor:
        advice = " Little is left to gain." if time < 1.3 * floor else ""
        lines.append(
            f"The floor set by {bound} is {time_text(floor)}. This takes {time / floor:.1f} times that.{advice}"
        )
    return lines


def _kernel_line(kernel: KernelTime) -> str:
    facts = [f"{kernel.launches} x", time_text(kernel.total_us) + " in all"]
    if kernel.custom:
        facts.append("the candidate's own")
        facts += [f"{kernel.registers} registers"] if kernel.registers else []
        facts += [f"{kernel.shared_bytes} B shared"] if kernel.shared_bytes else []
    facts += [f"{name} {value:,.0f}" for name, value in kernel.counters.items()]
    return f"- {kernel.label[:100]}: {', '.join(facts)}"


def _resource_line(kernel: KernelResources) -> str:
    spills = f"spills {kernel.spill_bytes} B, so keep fewer values live" if kernel.spill_bytes else "no spills"
    # Triton's figure is whole. The assembler's, for CUDA, lacks what is sized at the launch.
    shared = f"{kernel.shared_bytes} B shared" if kernel.shared_bytes else "no static shared memory"
    name = kernel.name if len(kernel.name) <= 100 else kernel.name.partition("(")[0][:100]
    return f"Compiled {name}: {kernel.registers} registers, {shared}, {spills}."
