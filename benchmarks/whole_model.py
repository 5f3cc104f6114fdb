"""Profiles and optimizes a workload with no model key, and then uses the exported package as its user would.

python benchmarks/whole_model.py WORKLOAD.py [--out DIR] [--profile] [flags of `kernelloop optimize`]
"""

import argparse
import importlib
import json
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from command import KERNELLOOP

RUNS = 20


def command(*words: str | Path) -> tuple[dict, float]:
    start = time.monotonic()
    finished = subprocess.run([*KERNELLOOP, *words, "--json"], stdout=subprocess.PIPE, check=False)
    return json.loads(finished.stdout), time.monotonic() - start


def served_calls(workload: Path, package: Path) -> str:
    """Without graphs, whose replays are not counted."""
    sys.path += [str(workload.parent), str(package.parent)]
    names, fast = runpy.run_path(str(workload)), importlib.import_module(package.name)
    device = json.loads((package / "manifest.json").read_text())["kernels"][0]["device"]
    torch.manual_seed(0)
    model = fast.accelerate(names["get_model"]().to(device), cuda_graphs=False)
    with torch.no_grad():
        for _ in range(RUNS):
            names["run"](model)
    served, others = fast.usage(model)
    return f"{served / (served + sum(others.values())):.2%} in {RUNS} runs. The others: {others}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--out", type=Path, help="where the package stays")
    parser.add_argument("--profile", action="store_true", help="first time `kernelloop profile` by itself")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.profile:
            print(f"Profile: {command('profile', arguments.workload, '--out', folder)[1]:.0f} s", flush=True)
        package = (arguments.out or Path(folder, "fast")).absolute()
        found, seconds = command("optimize", arguments.workload, "--out", package, *flags)
        print(f"Study: {seconds:.0f} s. {found['message']}", *found["notes"], sep="\n", flush=True)
        if found["kept"]:
            print(f"Calls of {', '.join(found['kept'])} served: {served_calls(arguments.workload, package)}")


if __name__ == "__main__":
    main()
