"""A run in the terminal as it goes, and as JSON at its end."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner

from ...agent.history import History, least_speedup, speedup
from ...agent.ledger import Entry, Ledger, Outcome
from ...agent.run.observer import Observer
from ...agent.wording import outcome_of, speedups_of, time_text
from ...optimizer.packaging.kernel_export import uses_include
from .verdict import plain


class RunView(Observer):
    """A line for each finished proposal. On a terminal, what is underway is shown beneath them."""

    def __init__(self, ledger: Ledger, server_url: str | None, *, to_stderr: bool) -> None:
        self._ledger, self._server_url = ledger, server_url
        self._console = Console(stderr=to_stderr, highlight=False)
        self._history = History(ledger.entries())
        self._started = time.monotonic() - self._history.seconds
        self._activities: dict[object, str] = {}
        self._totals = ""
        self._spinner = Spinner("dots")
        self._live = Live(get_renderable=self._underway, console=self._console, transient=True, redirect_stdout=False)

    def __enter__(self) -> Self:
        made = len(self._history.tries)
        resumed = f", resumed after {made} attempt{'s' * (made > 1)}" if made else ""
        self._say(f"Optimizing {self._ledger.problem.name}: run {self._ledger.run_id}{resumed}", "bold")
        if self._console.is_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def working(self, task: object, activity: str | None) -> None:
        if activity is None:
            self._activities.pop(task, None)
        else:
            self._activities[task] = activity

    def finished(self, entry: Entry) -> None:
        self._history.put(entry)
        best = next(iter(self._history.gains()), None)
        self._totals = ", ".join(filter(None, [best and f"best {speedup(best):.2f}x", _spend(self._history)]))
        is_confirmation = entry.proposal.origin == "confirmation"
        result = speedups_of(entry) if is_confirmation and speedup(entry) else outcome_of(entry, 140)
        style = "red" if entry.verdict and not speedup(entry) else "green" if least_speedup(entry) > 1 else "dim"
        head = plain(f"{self._clock()} {entry.proposal.number:>3}  {entry.proposal.label:<28}  ")
        self._console.print(head + plain(result, f"bold {style}" if entry == best else style), soft_wrap=True)

    def note(self, text: str) -> None:
        self._say(f"{self._clock()} {text}", "yellow")

    def show_outcome(self, outcome: Outcome, entries: list[Entry], winner: Entry | None, path: Path | None) -> None:
        failed = outcome.result == "failed"
        self._say("")
        console = Console(stderr=True, highlight=False) if failed else self._console
        console.print(plain(outcome.message, "bold red" if failed else "bold"), soft_wrap=True)
        if spend := _spend(History(entries)):
            self._say(f"Spent: {spend}")
        program, run_id = _program(), self._ledger.run_id
        server = f" --server {self._server_url}" if self._server_url and "--server" in sys.argv else ""
        if winner and winner.verdict and winner.verdict.environment:
            hardware, call = winner.verdict.environment.hardware, time_text(winner.verdict.time_us or 0)
            for warning in winner.verdict.warnings:
                self._say(f"Warning ({warning.code}): {warning.message}", "yellow")
            self._say(f"Winner: {path} ({call} a call on {hardware})", "bold green")
            needs = " It adds the header that the winner includes." * uses_include(winner.proposal.source or "")
            self._say(f"For a drop-in module with a test, run `{program} export {run_id}{server}`.{needs}")
        elif outcome.result != "no gain":
            self._say("To go on, give the same command with --resume.")
        if self._server_url:
            self._say(f"Dashboard: {self._server_url.rstrip('/')}/runs/{run_id}")
        else:
            self._say(f"Dashboard: run `{program} serve`, and open the link that it prints.")

    def _underway(self) -> Group:
        self._spinner.update(text=plain(f"{self._clock().strip()}  {self._totals}"))
        return Group(*(plain(f"  {text}", "dim") for text in list(self._activities.values())), self._spinner)

    def _clock(self) -> str:
        return "{:>3}:{:02}".format(*divmod(int(time.monotonic() - self._started), 60))

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(plain(text, style), soft_wrap=True)


def run_as_json(run_id: str | None, outcome: Outcome, entries: list[Entry], path: Path | None) -> dict[str, Any]:
    """A candidate that was judged again at the end carries that verdict, since the first was picked for being good."""
    history = History(entries)
    attempts, best = [], None
    for entry in history.tries:
        if entry.attempt is None or entry.verdict is None or entry.verdict.code == "cancelled":
            continue
        facts = entry.proposal.model_dump(exclude={"source", "skipped", "prompt", "reply", "turn", "ticket"})
        attempts.append({"id": entry.attempt, "verdict": json.loads(entry.verdict.model_dump_json()), **facts})
        for again in history.children_of(entry):
            if again.proposal.origin == "confirmation" and again.verdict and again.verdict.status != "infra_error":
                attempts[-1] |= {"verdict": json.loads(again.verdict.model_dump_json()), "confirmation": again.attempt}
                best = attempts[-1] if again.attempt == outcome.best else best
    return {
        "run": run_id,
        "ending": outcome.ending,
        "message": outcome.message,
        "attempts": attempts,
        "best": best,
        "path": path and str(path),
        "skipped": [
            {"number": one.proposal.number, "reason": one.proposal.skipped} for one in entries if one.proposal.skipped
        ],
        "tokens": history.tokens,
        "dollars": history.dollars,
        "seconds": outcome.seconds,
    }


def _spend(history: History) -> str:
    return f"{history.tokens:,} tokens" * bool(history.tokens) + f", ${history.dollars:.4f}" * bool(history.dollars)


def _program() -> str:
    """As the user would type it: `make run` does not put it on the path."""
    called = Path(sys.argv[0])
    if called.name != "kernelloop" or shutil.which("kernelloop") == str(called):
        return "kernelloop"
    return shlex.quote(str(called))
