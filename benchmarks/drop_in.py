"""What an export's drop-in adds to a call, over the kernel alone.

python benchmarks/drop_in.py [--device auto]
"""

import argparse
import importlib
import sys
import tempfile
import timeit
from pathlib import Path

import torch
from kernelloop.optimizer.packaging.kernel_export import JudgedKernel
from kernelloop.optimizer.packaging.package import kernel_package
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.options import Options

from kernelloop.folders import write_folder

SAMPLES = Path(__file__).parents[1] / "tests/samples"
CALLS = 5000


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="auto")
    problem, source = resolve_problem(str(SAMPLES / "wasteful.py")), (SAMPLES / "direct.py").read_text()
    with Evaluator() as evaluator, tempfile.TemporaryDirectory() as folder, torch.no_grad():
        verdict = evaluator.evaluate(problem, source, Options(device=parser.parse_args().device))
        write_folder(
            kernel_package(JudgedKernel(problem, source, verdict, "", confirmed=False), "fast"), Path(folder, "fast")
        )
        sys.path.insert(0, folder)
        fast = importlib.import_module("fast")
        kernel = fast.package.kernels["kernel"]
        device = kernel.manifest["device"]
        models = {"alone": kernel.new_candidate({}).to(device), "drop-in": fast.accelerate()}
        x, best = kernel.new_inputs({})[0][0].to(device), dict.fromkeys(models, 1.0)
        for _ in range(15):
            for name, model in models.items():
                best[name] = min(best[name], timeit.timeit(lambda model=model: model(x), number=CALLS) / CALLS)
        assert fast.usage(models["drop-in"]).kernel_calls == 15 * CALLS - 1
    alone, served = (seconds * 1e6 for seconds in best.values())
    print(
        f"Alone {alone:.1f} us, through the drop-in {served:.1f} us: {served - alone:.1f} more, {served / alone:.2f}x"
    )


if __name__ == "__main__":
    main()
