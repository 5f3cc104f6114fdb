"""Whether time and memory grow no faster than the input: each awkward input at one size, and at ten times that.

    python benchmarks/sizes.py [NAME...]

Each measurement has a process of its own, capped at 2 GiB and 30 s. Near 10, the ratio is linear. Near 100, it is not.
"""

import contextlib
import json
import resource
import subprocess
import sys
import time

from kernelloop.agent.proposers import knobs, replies, tuner
from kernelloop.problems.formats.table import format_of
from kernelloop.problems.source.catalog import problem_from_files, problem_from_source, starting_point
from kernelloop.sandbox.compile import diagnostics
from kernelloop.sandbox.compile.source.effort import Unsplittable
from kernelloop.sandbox.compile.source.split import Split
from kernelloop.service.dashboard.listing import difference, highlight

from kernelloop.errors import ProblemError

CANDIDATE = "```python\nclass ModelNew:\n    x = a0\n```\n"


def problem(extra):
    found = problem_from_source("large", starting_point() + extra)
    format_of(found).summary(found)


def task(text):
    problem_from_files("task", {"task.yml": text.encode()})


def tune(count):
    source = "".join(f"K{n} = 1\n" for n in range(count)) + f"KNOBS = { ({f'K{n}': [1, 2] for n in range(count)}) }"
    next(change for change in tuner._changes(knobs.read_knobs(source)) if knobs.set_knobs(source, change) != source)


def lines(count, step):
    return [f"x{n * step % 101} = 1" for n in range(count)]


def each(count, pattern):
    return "".join(pattern.format(n=n, next=n + 1) for n in range(count))


MEASURES = {
    "problem, a long list": (95_000, lambda n: problem(f"x = [{'1,' * n}]")),
    "problem, short lines": (3_500, lambda n: problem("x = 1\n" * n)),
    "problem, a formatted string": (400, lambda n: problem(f"x = f'{('{a}' + '.' * 20) * n}'")),
    "problem, a long string": (190_000, lambda n: problem(f"x = '{'a' * n}'")),
    "task.yml, nested": (4_000, lambda n: task("tests: " + "[" * n + "]" * n)),
    "task.yml, aliases": (5, lambda n: task("a0: &a0 1\n" + each(n, "a{next}: &a{next} [*a{n}, *a{n}, *a{n}]\n"))),
    "task.yml, long": (900, lambda n: task("tests:\n" + "- {a: 1}\n" * n)),
    "diff": (1_000, lambda n: difference(*(highlight("\n".join(lines(n, step))) for step in (1, 7)))),
    "compiler's lines": (3_000, lambda n: diagnostics._align(lines(n, 1), lines(n, 7))),
    "reply, fences in a string": (5_000, lambda n: replies.candidate_in('```\nx = """\n' + "```\n" * n, "ModelNew")),
    "reply, one long line": (20_000, lambda n: replies.candidate_in(".~~~a" * n + "`", "ModelNew")),
    "reply, in pieces": (
        500,
        lambda n: replies.candidate_in(
            "".join(f"```\na{k} = a{k + 1}\n```\n" for k in reversed(range(n))) + CANDIDATE, "ModelNew"
        ),
    ),
    "knobs": (500, tune),
    "splitter, types": (140, lambda n: Split(each(n, "struct S{next} {{ S{n} a; }};\n")).device()),
    "splitter, macros": (140, lambda n: Split(each(9 * n, "#define M{next} M{n}\n")[: 12 * n] + "\nint a = M9;" * n)),
    "splitter, angles": (5_000, lambda n: Split("int x = " + "a < " * n + "1;")),
    "splitter, names": (10_000, lambda n: Split("int " + "a::" * n + "b;")),
    "splitter, launches": (3_000, lambda n: Split("void f() {" + "k<<<" * n + "1,1>>>(); }")),
}


def measure(name, size):
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    with contextlib.suppress(ProblemError):
        problem("")  # Loads what is loaded once.
    before, start, outcome = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time(), "done"
    try:
        MEASURES[name][1](size)
    except (ProblemError, Unsplittable, replies.NoCandidate):
        outcome = "refused"
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(json.dumps([time.process_time() - start, megabytes, outcome]))


def main():
    if sys.argv[1:2] == ["--one"]:
        return measure(sys.argv[2], int(sys.argv[3]))
    print("| Input | Usual | Ten times that | Ratio |\n| --- | --- | --- | --- |")
    for name in sys.argv[1:] or MEASURES:
        commands = ([sys.executable, __file__, "--one", name, str(MEASURES[name][0] * times)] for times in (1, 10))
        usual, large = (json.loads(subprocess.check_output(command, timeout=30)) for command in commands)
        cells = [f"{seconds * 1000:,.0f} ms, {size:.0f} MB, {outcome}" for seconds, size, outcome in (usual, large)]
        print(f"| {name} | {' | '.join(cells)} | {large[0] / usual[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
