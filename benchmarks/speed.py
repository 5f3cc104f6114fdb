"""Measures how fast builds and verdicts are, each beside its baseline in the same run.

    python benchmarks/speed.py                                      every row that needs no corpus
    python benchmarks/speed.py build coverage same --typical DIR    chosen rows

A corpus is a folder of candidates (*.py, *.py.txt) at any depth. For the verdicts of `same` and `held`, NAME.py needs
its problem beside it, as NAME.problem.py.
"""

import argparse
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from build_rows import BuildBench
from corpus import draw
from device_rows import DeviceBench
from held_rows import held_by_corpus, held_by_large_weights
from kernelloop.sandbox.devices.inventory import Device, matching_devices
from rows import Row
from verdict_rows import serving

_CORPUS_ROWS = ["build", "coverage", "same", "experts"]
_SERVER_ROWS = ["verdict", "throughput", "mix", "memory", "device", "held", "large"]


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(_CORPUS_ROWS + _SERVER_ROWS))
    parser.add_argument("--typical", type=Path, help="a corpus of typical candidates")
    parser.add_argument("--strong", type=Path, help="a corpus of strong agents, for `coverage` and `experts`")
    parser.add_argument("--files", type=int, default=30, help="how many to draw from each corpus")
    parser.add_argument("--stock", type=int, default=4, help="on how many of them `build` times stock")
    parser.add_argument("--seed", type=int, default=0, help="of the draw")
    parser.add_argument("--repeats", type=int, default=7, help="for each row of `verdict`")
    parser.add_argument("--seconds", type=float, default=300, help="for `throughput` and `mix`")
    parser.add_argument("--attempts", type=int, default=1000, help="for `memory`")
    arguments = parser.parse_args()
    needs = dict.fromkeys(["build", "same", "held"], "typical") | {"experts": "strong"}
    needs["coverage"] = "strong" if arguments.strong else "typical"
    possible = [row for row in _CORPUS_ROWS + _SERVER_ROWS if row not in needs or getattr(arguments, needs[row])]
    arguments.rows = arguments.rows or possible
    if unknown := set(arguments.rows) - {*_CORPUS_ROWS, *_SERVER_ROWS}:
        parser.error(f"there is no row named {min(unknown)}")
    if lacking := set(arguments.rows) - {*possible}:
        parser.error(f"`{min(lacking)}` needs --{needs[min(lacking)]} DIR")
    return arguments


def corpus_rows(arguments: argparse.Namespace, bench: BuildBench, device: Device) -> Iterator[Row]:
    typical, strong = (
        draw(folder, arguments.files, arguments.seed) if folder else []
        for folder in (arguments.typical, arguments.strong)
    )
    if (arguments.typical and not typical) or (arguments.strong and not strong):
        raise SystemExit("A corpus holds no candidate with inline CUDA.")
    yield bench.warm_up()
    if "build" in arguments.rows:
        yield from bench.times(typical, arguments.stock)
    if "experts" in arguments.rows:
        yield bench.against_device_code(strong)
    if "coverage" in arguments.rows:
        corpora = [("typical", typical, 95), ("strong agents", strong, 60)]
        yield from (bench.coverage(*corpus) for corpus in corpora if corpus[1])
    if "same" in arguments.rows:
        # First, so that the GPU judges while stock builds. The next row finds those builds in the cache.
        if device.kind == "cuda" and any(sample.problem for sample in typical):
            yield bench.same_verdict(typical)
        yield bench.same_code(typical + strong)


def measure(arguments: argparse.Namespace, folder: Path, device: Device, cores: int) -> Iterator[Row]:
    if set(arguments.rows) & set(_CORPUS_ROWS):
        yield from corpus_rows(arguments, BuildBench(folder, device.arch, cores), device)
    if set(arguments.rows) & set(_SERVER_ROWS):
        with serving(folder, device.kind, cores) as bench:
            if "verdict" in arguments.rows:
                yield from bench.latencies(arguments.repeats)
            if "throughput" in arguments.rows:
                yield bench.throughput(arguments.seconds)
            if "mix" in arguments.rows:
                yield bench.training_mix(arguments.seconds)
            if "device" in arguments.rows and device.kind == "cuda":
                yield from DeviceBench(bench.gateway).rows()
            if "held" in arguments.rows and device.kind == "cuda":
                yield held_by_corpus(bench.gateway, draw(arguments.typical, arguments.files, arguments.seed))
            if "large" in arguments.rows and device.kind == "cuda":
                yield held_by_large_weights(bench.gateway)
            if "memory" in arguments.rows:
                yield bench.memory(arguments.attempts)


def main() -> None:
    arguments = read_arguments()
    device, cores = matching_devices("auto")[0], len(os.sched_getaffinity(0))
    print(f"{device.hardware}, {cores} cores, torch {importlib.metadata.version('torch')}\n")
    print("| Measure | Figure | Target | Detail |\n| --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(prefix="kernelloop-speed-") as folder:
        for row in measure(arguments, Path(folder), device, cores):
            print(f"| {row.measure} | {row.figure} | {row.target} | {row.detail} |", flush=True)


if __name__ == "__main__":
    main()
