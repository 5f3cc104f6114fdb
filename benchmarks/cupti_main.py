"""CUPTI's time for one call of each problem, in a queue of calls on inputs of their own. Reads and prints JSON."""

import json
import sys

import torch
from torch.profiler import ProfilerActivity, profile

_MOST_CALLS, _MOST_BYTES = 64, 2**30
_HEAD_START_CYCLES = 10_000_000


def kernel_microseconds(source: str) -> float:
    names = {}
    exec(source, names)
    model, size = names["Model"](), names["get_inputs"]()[0].nbytes
    inputs = [names["get_inputs"]() for _ in range(min(_MOST_CALLS, _MOST_BYTES // size))]
    outputs = [model(*each) for each in inputs]  # Loads the kernels, and fills the allocator.
    del outputs
    torch.zeros(torch.cuda.get_device_properties(0).L2_cache_size).amax().item()
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        outputs = [model(*each) for each in inputs]
        torch.cuda.synchronize()
    return sum(x.self_device_time_total for x in found.key_averages() if "spin_kernel" not in x.key) / len(outputs)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    print(json.dumps([kernel_microseconds(source) for source in json.load(sys.stdin)]))
