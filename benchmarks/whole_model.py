"""Optimizes each workload with no model key, and races its package, in a new process, against torch.compile.

python benchmarks/whole_model.py benchmarks/models/chat.py ... [--out DIR] [--peers default] [flags of `optimize`]

Each way has a process of its own. They warm up side by side, and are timed one at a time, in turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from command import KERNELLOOP

ROUNDS = 15
WAY = Path(__file__).with_name("whole_model_main.py")


def study(workload: Path, package: Path, flags: list[str]) -> dict:
    """Also notes when its first package was there."""
    start, first = time.monotonic(), None
    with tempfile.TemporaryFile() as printed:
        running = subprocess.Popen(
            [*KERNELLOOP, "optimize", workload, "--out", package, "--json", *flags], stdout=printed
        )
        while running.poll() is None:
            first = first or (time.monotonic() - start if package.exists() else None)
            time.sleep(0.5)
        printed.seek(0)
        return json.load(printed) | {"first_package": first, "whole": time.monotonic() - start}


def race(workload: Path, ways: list[str]) -> tuple[dict[str, float], dict[str, dict]]:
    """The median seconds of each way that works, and what each said once it was warm."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started = {way: subprocess.Popen([sys.executable, WAY, workload, way], **pipes) for way in ways}
    warm = {way: json.loads(line) for way, process in started.items() if (line := process.stdout.readline())}
    times = {way: [] for way in warm}
    for number in range(ROUNDS):
        for way in [*warm][:: -1 if number % 2 else 1]:
            print(number, file=started[way].stdin, flush=True)
            times[way].append(float(started[way].stdout.readline()))
    for process in started.values():
        process.communicate()
    return {way: statistics.median(each) for way, each in times.items()}, warm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, help="where the packages stay. One that is there already is used")
    parser.add_argument("--peers", help="modes of torch.compile, and `static` for generate's static cache")
    arguments, flags = parser.parse_known_args()
    modes = "default,reduce-overhead,max-autotune,static" if torch.cuda.is_available() else "default,max-autotune"
    with tempfile.TemporaryDirectory() as folder:
        for workload in arguments.workloads:
            package = ((arguments.out or Path(folder)) / f"fast_{workload.stem}").absolute()
            if not package.exists():
                found = study(workload, package, flags)
                first = f"{found['first_package']:.0f} s" if found["first_package"] else "never"
                print(f"{workload.name}: {found['whole']:.0f} s, first package {first}. {found['message']}", flush=True)
            peers = [
                x
                for x in (arguments.peers or modes).split(",")
                if x != "static" or ".generate(" in workload.read_text()
            ]
            ours = str(package) if package.exists() else "eager"
            seconds, warm = race(workload, [*dict.fromkeys(["eager", ours, *peers])])
            best = min((way for way in seconds if way in ("eager", *peers)), key=seconds.get)
            print(", ".join(f"{Path(way).name} {each * 1e3:.4g} ms" for way, each in seconds.items()))
            print(f"{workload.name}: {seconds[best] / seconds[ours]:.2f}x against {best}. {warm[ours]}", flush=True)


if __name__ == "__main__":
    main()
