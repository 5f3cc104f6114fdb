"""One way to run a workload, for whole_model.py: `eager`, `static`, `liger`, a mode of torch.compile, or a package.

It prints a line once it is warm, and then the seconds of one run for each seed that it reads, or else a profile.
"""

import importlib
import json
import os
import runpy
import sys
import time
from pathlib import Path

import torch
from gpu_profile import profile_of

WARM_UP_RUNS = 6


def main() -> None:
    workload, way, replies = Path(sys.argv[1]), sys.argv[2], os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path += [str(workload.parent), str(Path(way).parent)]
    names, device = runpy.run_path(str(workload)), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model, start, package = names["get_model"]().to(device), time.perf_counter(), None

    def seconds_of_a_run(seed: int) -> float:
        torch.manual_seed(seed)
        begin = time.perf_counter()
        with torch.set_grad_enabled("--backward" in sys.argv):
            names["run"](model)
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - begin

    if Path(way).is_dir():
        package = importlib.import_module(Path(way).name)
        package.accelerate(model)
        package.build()
    elif way == "static":
        model.generation_config.cache_implementation = "static"
    elif way == "liger":
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    elif way != "eager":
        model.forward = torch.compile(model.forward, mode=way)
    facts = {"start-up": time.perf_counter() - start, "first run": seconds_of_a_run(0)}
    for seed in range(WARM_UP_RUNS):
        seconds_of_a_run(seed)
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        seconds_of_a_run(0)
        facts["peak GiB"] = torch.cuda.max_memory_reserved() / 2**30  # With the pools of graphs.
    usage = package.usage(model)._asdict() if package else {}
    print(json.dumps({name: round(each, 3) for name, each in facts.items()} | usage), file=replies, flush=True)
    for line in sys.stdin:
        is_seed = line.strip().isdigit()
        reply = seconds_of_a_run(int(line)) if is_seed else profile_of(lambda: seconds_of_a_run(0))
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
