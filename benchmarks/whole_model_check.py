"""What the whole-model check refuses and passes: four planted faults, a package, and torch.compile.

python benchmarks/whole_model_check.py benchmarks/models/smollm2.py [--package DIR] [--compile] [--seeds 20]
"""

import argparse
import runpy
import threading
from contextlib import closing
from pathlib import Path

from kernelloop.optimizer.bench.bench import WorkloadBench
from kernelloop.optimizer.packaging.package import package_files
from kernelloop.optimizer.plans import Plan
from kernelloop.optimizer.records import Recipe
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.options import Options

from kernelloop.folders import write_folder

PLANTED = runpy.run_path(str(Path(__file__).parents[1] / "tests/samples/planted_faults.py"))


def report(name, bench, process, seeds):
    with process:
        found = [bench.check(process, seed) for seed in range(100, 100 + seeds)]
    errors, bounds = ([getattr(each, x) for each in found if each.bound] or [0] for x in ("error", "bound"))
    figures = f"error {min(errors):.2%} to {max(errors):.2%}, bound {min(bounds):.2%} to {max(bounds):.2%}"
    fault = next((each.fault for each in found if each.fault), "")
    print(f"{name}: passes {sum(each.passes for each in found)} of {seeds}, {figures}. {fault}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path)
    parser.add_argument("--package", type=Path, help="from `kernelloop optimize` of that workload")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--fault-seeds", type=int, default=5)
    given = parser.parse_args()
    workload, options = given.workload.resolve(), Options(timeout=1500)
    with closing(
        WorkloadBench(resolve_problem(str(workload)), options, workload.parent, [], threading.Event())
    ) as bench:
        bench.take_survey()
        bench.require_checkable()
        for fault in PLANTED["FAULTS"] if given.fault_seeds else ():
            process = bench.accelerated(PLANTED["package_with"](fault, bench.folder), frozen_weights=False)
            report(fault.__name__, bench, process, given.fault_seeds)
        if given.package:
            process = bench.accelerated(given.package.resolve(), frozen_weights=False)
            print(bench.counts(process))
            report("the package", bench, process, given.seeds)
        if given.compile:
            recipe = Recipe(plan=Plan(compile_mode="default"), entries=bench.survey.entries)
            write_folder(package_files([], recipe), folder := bench.folder / "compiled" / "accelerated")
            report(recipe.plan.name, bench, bench.accelerated(folder, recipe.plan, frozen_weights=False), given.seeds)


if __name__ == "__main__":
    main()
