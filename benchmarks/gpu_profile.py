"""Where the GPU's time goes in one call."""

from collections import Counter, defaultdict

import torch


def profile_of(call, most_kernels=12):
    """A kernel that overlaps the one before it is charged only the time that it adds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (x for x in profile.profiler.kineto_results.events() if x.device_type() == torch.autograd.DeviceType.CUDA)
    added, counts, launches, end = Counter(), Counter(), defaultdict(list), 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        name = event.name().removeprefix("void ").replace("at::native::", "")[:60]
        added[name] += max(event.end_ns() - max(event.start_ns(), end), 0) / 1e6
        counts[name] += 1
        launches[event.correlation_id()].append(event)
        end = max(end, event.end_ns())
    replays = sorted((each[-1].end_ns() - each[0].start_ns()) / 1e3 for each in launches.values() if len(each) > 8)
    return {
        "busy ms": round(added.total(), 2),
        "quartiles of a replay in us": [round(replays[len(replays) * at // 4]) for at in (1, 2, 3) if replays],
        "kernels": [f"{name} x{counts[name]}: {each:.2f} ms" for name, each in added.most_common(most_kernels)],
    }
