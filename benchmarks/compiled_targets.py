"""Submits torch.compile as the candidate for every target of each workload. Every verdict should be correct.

python benchmarks/compiled_targets.py benchmarks/models/experts.py ... [--device cuda] [--jobs 4]
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.options import Options

import kernelloop

CANDIDATE = (Path(__file__).with_name("workload") / "compiled_candidate.py").read_text()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="how many share the device")
    parser.add_argument("--only", action="append", metavar="TARGET", help="may be repeated")
    arguments = parser.parse_args()
    options = Options(device=arguments.device, stop_after="check", timeout=1800)

    def is_correct(name: str, problem: str) -> bool:
        verdict = evaluator.evaluate(resolve_problem(problem), CANDIDATE, options)
        found = verdict.feedback if verdict.status != "correct" else " ".join(x.message for x in verdict.risks)
        print(f"{name}: {verdict.status} {found}", flush=True)
        return verdict.status == "correct"

    judged, pool = [], ThreadPoolExecutor(arguments.jobs)
    with tempfile.TemporaryDirectory() as folder, Evaluator(warm=True) as evaluator, pool:
        for workload in arguments.workloads:
            targets = kernelloop.profile(workload, out=Path(folder, workload.stem), device=options.device).targets
            chosen = [x for x in targets if x.problem and x.name in (arguments.only or [x.name])]
            judged += [pool.submit(is_correct, f"{workload.stem}/{x.name}", x.problem) for x in chosen]
    correct = sum(each.result() for each in judged)
    print(f"{correct} of {len(judged)} correct")
    return int(correct < len(judged) or not judged)


if __name__ == "__main__":
    sys.exit(main())
