"""Optimizes each workload with no model key, and races its package, in a new process, against torch.compile.

python benchmarks/whole_model.py benchmarks/models/chat.py ... [--out DIR] [--peers default] [flags of `optimize`]

Each way has a process of its own. They warm up side by side, and are timed one at a time, in turns.
"""

import argparse
import json
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from command import KERNELLOOP

ROUNDS = 9
WAY = Path(__file__).with_name("whole_model_main.py")


def study(workload: Path, package: Path, flags: list[str]) -> None:
    """Prints how long it took, and when its first package was there. Its JSON stays beside the package."""
    start, first, result = time.monotonic(), "never", package.with_suffix(".json")
    with result.open("w") as printed:
        running = subprocess.Popen(
            [*KERNELLOOP, "optimize", workload, "--out", package, "--json", *flags], stdout=printed
        )
        while running.poll() is None:
            first = f"{time.monotonic() - start:.0f} s" if first == "never" and package.exists() else first
            time.sleep(0.5)
    message = json.loads(result.read_text() or "{}").get("message", f"It exited with {running.returncode}.")
    print(f"{workload.name}: {time.monotonic() - start:.0f} s, first package {first}. {message}", flush=True)


def without_kernels(package: Path) -> Path:
    """A copy of the package in which Inductor does the kernels' work, inside the same graphs."""
    copy = shutil.copytree(package, package.with_name(f"{package.name}_no_kernels"), dirs_exist_ok=True)
    plan = json.loads((copy / "manifest.json").read_text())["plan"]
    entries = [each | {"warm_up": []} for each in plan["entries"]]  # Only the run's own calls need compiling.
    plan |= {"compile_mode": plan["compile_mode"] or "default", "compile_cache": None, "entries": entries}
    (copy / "manifest.json").write_text(json.dumps({"plan": plan, "kernels": []}))
    return copy


def start_ways(workload: Path, ways: list[str], flags: list[str]) -> dict[str, subprocess.Popen]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    backward = ["--backward"] * ("--backward" in flags)
    return {way: subprocess.Popen([sys.executable, WAY, workload, way, *backward], **pipes) for way in ways}


def wait_until_warm(started: dict[str, subprocess.Popen], deadline: float) -> dict[str, dict]:
    """What each way said once it was warm. One that fails, or is not warm in time, is ended and left out."""
    warm = {}
    for way, process in started.items():
        is_ready = select.select([process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
        if is_ready and (line := process.stdout.readline()):
            warm[way] = json.loads(line)
        else:
            process.kill()
    return warm


def race(processes: dict[str, subprocess.Popen]) -> dict[str, float]:
    """The median seconds of each way."""
    times = {way: [] for way in processes}
    for number in range(ROUNDS):
        for way in [*processes][:: -1 if number % 2 else 1]:
            print(number, file=processes[way].stdin, flush=True)
            times[way].append(float(processes[way].stdout.readline()))
    return {way: statistics.median(each) for way, each in times.items()}


def report(workload: Path, ours: str, started: dict[str, subprocess.Popen], warm: dict[str, dict]) -> None:
    seconds = race({way: started[way] for way in warm})
    if ours in warm and torch.cuda.is_available():
        print("profile", file=started[ours].stdin, flush=True)
        warm[ours] |= json.loads(started[ours].stdout.readline())
    for way, process in started.items():
        process.communicate()
        found = f"{seconds[way] * 1e3:.4g} ms {warm[way]}" if way in warm else "failed, or was not warm in time"
        print(f"  {Path(way).name}: {found}")
    if {"eager", ours} <= seconds.keys():
        best = min((way for way in seconds if not Path(way).is_dir()), key=seconds.get)
        print(f"{workload.name}: {seconds[best] / seconds[ours]:.2f}x against {best}", flush=True)
        for way in (way for way in seconds if way != ours and Path(way).is_dir()):
            print(f"{workload.name}: {seconds[way] / seconds[ours]:.2f}x from its kernels", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, help="where the packages stay. One that is there already is used")
    parser.add_argument("--peers", help="modes of torch.compile, `static` for generate's static cache, and `liger`")
    parser.add_argument("--no-kernels", action="store_true", help="also time each package with Inductor in their place")
    parser.add_argument("--jobs", type=int, default=1, help="how many workloads are studied and warmed side by side")
    parser.add_argument("--warm-seconds", type=float, default=1800, help="a way that takes longer is left out")
    arguments, flags = parser.parse_known_args()
    modes = "default,reduce-overhead,max-autotune,static" if torch.cuda.is_available() else "default,max-autotune"
    peers = [*filter(None, (modes if arguments.peers is None else arguments.peers).split(","))]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        (out := (arguments.out or Path(folder)).absolute()).mkdir(parents=True, exist_ok=True)
        packages = {workload: out / f"fast_{workload.stem}" for workload in arguments.workloads}
        for each in [pool.submit(study, x, package, flags) for x, package in packages.items() if not package.exists()]:
            each.result()
        ours = {workload: str(package) if package.exists() else "eager" for workload, package in packages.items()}
        for at in range(0, len(ours), arguments.jobs):
            started, deadline = {}, time.monotonic() + arguments.warm_seconds
            for workload in [*ours][at : at + arguments.jobs]:
                own = [x for x in peers if x != "static" or ".generate(" in workload.read_text()]
                if arguments.no_kernels and packages[workload].exists():
                    own.append(str(without_kernels(packages[workload])))
                started[workload] = start_ways(workload, [*dict.fromkeys(["eager", ours[workload], *own])], flags)
            warm = {workload: wait_until_warm(each, deadline) for workload, each in started.items()}
            for workload, each in started.items():
                report(workload, ours[workload], each, warm[workload])


if __name__ == "__main__":
    main()
