"""Submits each reference as its own candidate. Every verdict should be correct, and every interval should hold 1.

python benchmarks/self_comparison.py KernelBench/level2/1_*.py ... [--device cuda] [--check-only]
"""

import argparse
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.options import Options


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["fp16", "bf16"])
    parser.add_argument("--check-only", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="how many share the device")
    parser.add_argument("--verdicts", type=Path, help="a file to which each verdict is added, as a line of JSON")
    arguments = parser.parse_args()
    stop_after = "check" if arguments.check_only else None
    options = Options(
        device=arguments.device, candidate_class="Model", stop_after=stop_after, precision=arguments.precision
    )

    correct, speedups, held = 0, [], []
    with Evaluator(warm=True) as evaluator, ThreadPoolExecutor(arguments.jobs) as pool:
        verdicts = pool.map(
            lambda path: evaluator.evaluate(resolve_problem(str(path)), path.read_text(), options), arguments.problems
        )
        for path, verdict in zip(arguments.problems, verdicts, strict=True):
            if arguments.verdicts:
                with arguments.verdicts.open("a") as file:
                    print(verdict.model_dump_json(), file=file)
            correct += verdict.status == "correct"
            result = verdict.status if verdict.status == "correct" else f"{verdict.status}: {verdict.feedback}"
            if verdict.speedup:
                speedups.append(one := verdict.speedup["eager"])
                result += f" {verdict.time_us:,.0f} us {one.ratio:.3f} [{one.low:.3f}, {one.high:.3f}]"
            if on_device := (verdict.device_speedup or {}).get("eager"):
                result += f", on the device {on_device.ratio:.3f} [{on_device.low:.3f}, {on_device.high:.3f}]"
            held.append(verdict.seconds_alone or 0)
            notes = [w.message if w.code == "no_fp64" else w.code for w in verdict.warnings]
            notes = [note for note in notes if note != "no_custom_kernel"]
            share = max((error.error / error.bound for error in verdict.errors if error.bound), default=0)
            seconds = sum(verdict.seconds.values())
            print(
                f"{path.parent.name}/{path.stem[:28]} {result} error/bound {share:.2f} {seconds:.1f} s",
                *notes,
                flush=True,
            )

    print(f"{correct} of {len(arguments.problems)} correct; median time alone on the device {median(held):.1f} s")
    if speedups:
        holding = sum(one.low <= 1 <= one.high for one in speedups)
        spread = math.sqrt(sum(math.log(one.ratio) ** 2 for one in speedups) / len(speedups))
        furthest = max(abs(one.ratio - 1) for one in speedups)
        print(f"{holding} of {len(speedups)} intervals hold 1; RMS of log ratio {spread:.4f}; furthest {furthest:.1%}")
    return int(correct < len(arguments.problems))


if __name__ == "__main__":
    sys.exit(main())
