"""Optimizes every built-in problem without a model, side by side on one device, and prints a table.

    python benchmarks/optimize_builtins.py [--attempts N] [--json FILE] [PROBLEM ...]

Each row's figures are those of the winner's confirmation, in which its baselines are timed beside it.
"""

import argparse
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelloop.agent.history import History
from kernelloop.agent.run.loop import run_loop
from kernelloop.agent.run.observer import Observer
from kernelloop.agent.settings import RunSettings
from kernelloop.agent.wording import outcome_of, ratio_text, time_text
from kernelloop.problems.source.catalog import builtin_names, builtin_problem, starters
from kernelloop.sandbox.options import Options
from kernelloop.service.library.connect import open_gateway

STARTED = time.monotonic()


class Log(Observer):
    def __init__(self, name):
        self.name = name

    def finished(self, entry):
        stages = entry.verdict.seconds if entry.verdict else ""
        clock = time.monotonic() - STARTED
        print(f"{clock:4.0f} s {self.name}: {entry.proposal.label}: {outcome_of(entry)} {stages}", flush=True)


def optimize(gateway, name, arguments, stop):
    problem = builtin_problem(name)
    # Where there is a starter, it comes first.
    attempts = arguments.attempts or (1 if starters(problem) else 2)
    compiles = arguments.compile is None or name in arguments.compile
    options = Options(device=arguments.device, baselines=("eager", "compile") if compiles else ("eager",))
    ledger = gateway.start_run(problem, RunSettings(options=options, attempts=attempts))
    outcome = run_loop(ledger, stop=stop, observer=Log(name))
    history = History(ledger.entries())
    row = {"problem": name, "attempts": len(history.tries), "message": outcome.message}
    if confirmation := next((one for one in history.entries if outcome.best and one.attempt == outcome.best), None):
        source = history.untuned(history.parent_of(confirmation)).proposal
        row |= {"winner": source.label, "origin": source.origin, "verdict": confirmation.verdict}
    return row


def print_table(rows):
    print("\n| Problem | Attempts | Winner | Time | Over eager | Over torch.compile |\n" + "| --- " * 6 + "|")
    for row in rows:
        cells = [row["message"], "", "", ""]
        if verdict := row.get("verdict"):
            ratios = [
                ratio_text(verdict.speedup[name]) if name in verdict.speedup else "" for name in ("eager", "compile")
            ]
            cells = [row["winner"], time_text(verdict.time_us), *ratios]
        print(f"| {row['problem']} | {row['attempts']} | {' | '.join(cells)} |")
    won = [row for row in rows if "verdict" in row]
    for baseline in ("eager", "compile"):
        timed = [row for row in won if baseline in row["verdict"].speedup]
        gains = [row for row in timed if row["verdict"].speedup[baseline].is_gain]
        by_starter = sum(row["origin"] == "starter" for row in gains)
        print(f"Beats {baseline} on {len(gains)} of {len(timed)} timed against it, {by_starter} with a starter kernel.")
    hardware = won[0]["verdict"].environment.hardware if won else "this device"
    print(f"{time.monotonic() - STARTED:.0f} s on {hardware}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", default=builtin_names())
    parser.add_argument("--device", default="auto")
    parser.add_argument("--attempts", type=int, help="for each problem; default 1 with a starter and 2 without")
    parser.add_argument("--compile", nargs="*", metavar="PROBLEM", help="time torch.compile on these alone")
    parser.add_argument("--limit", type=float, default=420, help="seconds after which unfinished runs are stopped")
    parser.add_argument("--json", type=Path, help="also write the rows, with their verdicts, to this file")
    arguments = parser.parse_args()
    stop = threading.Event()
    timer = threading.Timer(arguments.limit, stop.set)
    timer.daemon = True
    timer.start()
    with open_gateway(warm=True) as gateway, ThreadPoolExecutor(len(arguments.problems)) as pool:
        rows = list(pool.map(lambda name: optimize(gateway, name, arguments, stop), arguments.problems))
    print_table(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, default=lambda verdict: json.loads(verdict.model_dump_json())))


if __name__ == "__main__":
    main()
