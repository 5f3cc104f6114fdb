"""Measures the loop with a model on KernelBench problems drawn at random, against torch.compile.

    python benchmarks/loop_on_kernelbench.py CHECKOUT --model anthropic/NAME [--json FILE]

By default: 20 problems of level 2, in bf16, with three candidates from the model for each, whose knobs the tuner may
search. The model has only our tools, and no memory of other problems. A problem's figure is a second measurement of
its best kernel, even where that is below 1x. One with no kernel that may win counts as 1x.

It prints the share that is correct, and the median and geometric mean of the speed-up. It exits with 3 if a problem's
set-up failed or its timing was too noisy.
"""

import argparse
import json
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelloop.agent.history import History
from kernelloop.agent.run.loop import run_loop
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.agent.wording import outcome_of
from kernelloop.cli.flags import make_options
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.problems.source.problem_sets import find_kernelbench
from kernelloop.sandbox.isolation.layers import require_confined_files
from kernelloop.service.library.connect import open_gateway

ATTEMPTS_IN_A_ROUND = 17
"""The model's candidate, and all the settings that the tuner may try for it."""


def measure(gateway, problem, settings, host):
    ledger = gateway.start_run(problem, settings)
    outcome = run_loop(ledger, host=host)
    history = History(ledger.entries())
    asked = [entry for entry in history.tries if entry.proposal.origin == "model"]
    row = {"problem": problem.name, "run": ledger.run_id, "rounds": [*map(outcome_of, asked)], "tokens": history.tokens}
    verdict = next((entry.verdict for entry in history.entries if outcome.best and entry.attempt == outcome.best), None)
    if verdict is None and (ranking := history.ranking()):  # The loop measures again only what beats eager.
        verdict = gateway.judge(problem, ranking[0].proposal.source, settings.options).verdict
    is_correct = verdict is not None and verdict.status == "correct" and not verdict.risks
    speedups = (verdict.speedup or {}) if is_correct else {}
    is_timed = "compile" in speedups and not speedups["compile"].too_noisy
    # A fault of the set-up, a baseline that failed or a noisy machine says nothing of the model.
    is_measured = outcome.result not in ("failed", "unmeasured") and (is_timed or not is_correct)
    row |= {"correct": is_correct, "measured": is_measured, "message": outcome.message}
    row |= {f"over_{x}": speedups[x].ratio if is_measured and is_correct else 1.0 for x in ("eager", "compile")}
    print(f"{problem.name}: {outcome.message}", file=sys.stderr, flush=True)
    return row | {"hardware": verdict and verdict.environment and verdict.environment.hardware}


def summary_of(rows):
    ratios = [row["over_compile"] for row in rows]
    return {
        "correct": sum(row["correct"] for row in rows) / len(rows),
        "median": statistics.median(ratios),
        "geometric_mean": statistics.geometric_mean(ratios),
        "unmeasured": [row["problem"] for row in rows if not row["measured"]],
        "hardware": sorted({row["hardware"] for row in rows} - {None}),
    }


def print_table(rows, summary):
    print("| Problem | Rounds | Tokens | Correct | Over eager | Over torch.compile |\n" + "| --- " * 6 + "|")
    for row in rows:
        correct = "not measured" if not row["measured"] else "yes" if row["correct"] else "no"
        cells = f"{correct} | {row['over_eager']:.2f}x | {row['over_compile']:.2f}x"
        print(f"| {row['problem']} | {len(row['rounds'])} | {row['tokens']:,} | {cells} |")
    print(
        f"{summary['correct']:.0%} of {len(rows)} correct. Over torch.compile: median {summary['median']:.2f}x, "
        f"geometric mean {summary['geometric_mean']:.2f}x. On {', '.join(summary['hardware']) or 'no device'}."
    )
    if summary["unmeasured"]:
        print(f"These figures do not stand, since {', '.join(summary['unmeasured'])} could not be measured.")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="of KernelBench")
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--model", help="openai/NAME or anthropic/NAME")
    asked.add_argument("--command", help="a shell command that reads a prompt and writes a reply")
    parser.add_argument("--base-url")
    parser.add_argument("--effort")
    parser.add_argument("--backend", help="default: the device's")
    parser.add_argument("--level", type=int, default=2)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the draw")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--size", action="append", metavar="NAME=VALUE", help="for a rehearsal on the CPU")
    parser.add_argument("--server", metavar="URL")
    parser.add_argument("--jobs", type=int, default=4, help="problems to work on at once")
    parser.add_argument("--json", type=Path, help="also write the rows and the summary to this file")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    paths = {name: x for name, x in find_kernelbench(arguments.checkout).items() if f"L{arguments.level}-" in name}
    if not 0 < arguments.count <= len(paths):
        sys.exit(f"Cannot draw {arguments.count}: {arguments.checkout} has {len(paths)} of level {arguments.level}.")
    drawn = random.Random(arguments.seed).sample(list(paths), arguments.count)
    problems = [resolve_problem(str(paths[name])).model_copy(update={"name": name}) for name in drawn]
    options = make_options(
        device=arguments.device, precision=arguments.precision, sizes=arguments.size, baselines=["eager", "compile"]
    )
    chosen = {name: getattr(arguments, name) for name in ("model", "effort", "backend", "rounds")}
    attempts = ATTEMPTS_IN_A_ROUND * arguments.rounds
    settings = RunSettings(options=options, attempts=attempts, parallel=1, memory=False, **chosen)
    host = HostSettings(arguments.base_url, arguments.command)
    with open_gateway(arguments.server, warm=True, device=options.device) as gateway:
        if gateway.url is None:
            require_confined_files("a model")
        with ThreadPoolExecutor(arguments.jobs) as pool:
            rows = list(pool.map(lambda problem: measure(gateway, problem, settings, host), problems))
    print_table(rows, summary := summary_of(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps({"summary": summary, "rows": rows}, indent=1))
    sys.exit(3 if summary["unmeasured"] else 0)


if __name__ == "__main__":
    main()
