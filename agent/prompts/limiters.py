"""What limits a correct candidate, and what to try next. Each piece of advice names a page of the knowledge."""

from ...sandbox.times import CaseResult, KernelTime

_NEAR_THE_FLOOR = 1.3
_BUSY, _IDLE = 70, 40
"""Percent of a unit's peak."""


def limiter_line(case: CaseResult, on_gpu: bool) -> str:
    """Names the bottleneck, and what to try. The first cause that applies is the one to work on."""
    call, on_device = case.times["candidate"].median_us, case.device_times.get("candidate")
    busy = sum(kernel.total_us for kernel in case.kernels)
    time = on_device.median_us if on_device else min(busy or call, call)
    slowest = max(case.kernels, key=lambda kernel: kernel.total_us, default=None)
    memory, arithmetic = case.floor_us or 0, case.compute_floor_us or 0
    arithmetic = arithmetic if time > 0.9 * arithmetic else 0
    if on_gpu and time < 0.6 * call and time < (case.host_us or call):
        return _line("launching", "Fuse kernels, and cut allocations and Python between launches", "launch-overhead")
    if slowest and not slowest.custom and slowest.total_us > 0.5 * busy:
        advice = "Look for algebra that shrinks it, or fuse its neighbours into a kernel that replaces it"
        return _line(f"torch's own {slowest.label[:60]}", advice, "less-work")
    if not on_gpu:
        return _line("its own loops", "Vectorise the innermost, and split large ones over threads", "cpu")
    if arithmetic > memory:
        near = time < _NEAR_THE_FLOOR * arithmetic
        advice = "Only less arithmetic can help" if near else "Use tensor cores and larger tiles, and load ahead"
        return _line("arithmetic", advice, "less-work" if near else "tensor-cores")
    if time < _NEAR_THE_FLOOR * memory:
        return _line("memory bandwidth", "Only moving fewer bytes can help", "less-work")
    if sum(kernel.launches for kernel in case.kernels) > 1:
        return _line("passes over memory", "Fuse its kernels, so that intermediates stay on the chip", "reductions")
    if time < 4:
        return _line("the cost of one launch", "Only fusing it with its neighbours can help", "launch-overhead")
    return _line("memory access", "Load wide and contiguously, and keep more loads in flight", "memory-bandwidth")


def counter_lines(kernel: KernelTime) -> list[str]:
    """What Nsight Compute's counters mean for this kernel."""
    counters = kernel.counters
    compute, dram = counters.get("compute_throughput_percent"), counters.get("dram_throughput_percent")
    if compute is None or dram is None:
        return []
    occupancy, lines = counters.get("occupancy_percent", 100), []
    if dram >= _BUSY:
        lines.append(f"Memory runs at {dram:.0f}% of its peak, so only fewer bytes can help.")
    elif compute >= _BUSY:
        lines.append(f"Its busiest unit runs at {compute:.0f}% of its peak: cut instructions, or use tensor cores.")
    elif occupancy < _IDLE:
        lines.append(
            f"It waits, and only {occupancy:.0f}% of the warps are resident to cover that: launch more blocks, "
            "or use fewer registers and less shared memory in each (see `occupancy`)."
        )
    else:
        lines.append(
            f"Neither memory ({dram:.0f}%) nor arithmetic ({compute:.0f}%) is busy, so it waits on latency: "
            "give each thread several independent loads, and fewer barriers."
        )
    if (conflicts := counters.get("shared_bank_conflicts", 0)) > 1000 * kernel.total_us / max(kernel.launches, 1):
        lines.append(f"It has {conflicts:,.0f} shared-memory bank conflicts: pad or swizzle rows (see `occupancy`).")
    return [f"  {line}" for line in lines]


def _line(limit: str, advice: str, page: str) -> str:
    return f"Limited by {limit}. {advice} (search_knowledge: `{page}`)."
