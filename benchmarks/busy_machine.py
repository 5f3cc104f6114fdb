"""Timing beside busy loops: is a real gain still found, and is a reference still no faster than itself?

python benchmarks/busy_machine.py [--loops N] [--gains 10] [--ties 40] [--verdicts FILE]
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path

from kernelloop.problems.source.catalog import BUILTIN_FOLDER, resolve_problem, standalone
from kernelloop.problems.spec import Problem
from kernelloop.sandbox.evaluate import Evaluator
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.times import Speedup

from kernelloop.capacity import usable_cores

STARTER = BUILTIN_FOLDER / "gibbs" / "starter_cpu.py"
TIES = ("gibbs", "add_rms_norm", "rotary", "langevin")
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent:\n    sum(range(10**6))"
"""It ends with the benchmark, even one that is killed."""


@contextmanager
def busy_loops(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN])).kill)
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", type=int, default=2 * usable_cores())
    parser.add_argument("--gains", type=int, default=10, help="how often the Gibbs starter is judged")
    parser.add_argument("--ties", type=int, default=40, help="how many references are judged against themselves")
    parser.add_argument("--problems", nargs="+", default=TIES, help="those references")
    parser.add_argument("--verdicts", type=Path, help="a file to which each verdict is added, as a line of JSON")
    arguments = parser.parse_args()
    gibbs, starter, options = resolve_problem("gibbs"), standalone(STARTER), Options(device="cpu")
    itself, disagreements = Options(device="cpu", candidate_class="Model"), []

    def timed(problem: Problem, source: str, options: Options) -> Speedup:
        verdict = evaluator.evaluate(problem, source, options)
        if not verdict.speedup:
            sys.exit(f"{problem.name} was not timed. {verdict.feedback}")
        if arguments.verdicts:
            with arguments.verdicts.open("a") as file:
                print(verdict.model_dump_json(), file=file)
        one, notes = verdict.speedup["eager"], [x.code for x in verdict.warnings if x.code != "no_custom_kernel"]
        disagreements.append("timer_disagrees" in notes)
        rounds, seconds = len(verdict.cases[0].times["candidate"].samples_us), verdict.seconds["time"]
        result = f"{one.ratio:.2f} [{one.low:.2f}, {one.high:.2f}] in {rounds} rounds, {seconds:.1f} s"
        print(f"{problem.name} {result}, load {os.getloadavg()[0]:.1f}", *notes, flush=True)
        return one

    with Evaluator(warm=True) as evaluator:
        evaluator.evaluate(gibbs, starter, Options(device="cpu", stop_after="build"))
        with busy_loops(arguments.loops):
            gains = [timed(gibbs, starter, options) for _ in range(arguments.gains)]
            problems = map(resolve_problem, sorted(islice(cycle(arguments.problems), arguments.ties)))
            ties = [timed(problem, problem.source, itself) for problem in problems]

    found = sum(one.is_gain and one.high <= 2 * one.low for one in gains)
    holding = sum(one.low <= 1 <= one.high for one in ties)
    false_gains = sum(one.is_gain and one.ratio > 1.1 for one in ties)
    print(f"Beside {arguments.loops} busy loops on {usable_cores()} cores:")
    print(f"{found} of {len(gains)} gains found, with ends within a factor of 2")
    print(f"{holding} of {len(ties)} intervals hold 1; {false_gains} called a gain above 1.1")
    print(f"{sum(disagreements)} told that their timer disagrees")
    return int(found < len(gains) or holding < 0.9 * len(ties) or false_gains > 0 or any(disagreements))


if __name__ == "__main__":
    sys.exit(main())
