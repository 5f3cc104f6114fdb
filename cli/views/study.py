"""A study of a workload in the terminal, and as JSON."""

import math
import time
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ...agent.ledger import Outcome
from ...optimizer.packaging.package import import_line
from ...optimizer.records import Study, StudyProgress
from ...optimizer.workload.report import WorkloadProfile
from ...service.gateway import Gateway
from ...service.ledger import all_entries
from .run import run_as_json
from .verdict import plain

_NOT_FOR_JSON = {"step", "outcome", "recipe", "run", "chosen", "searches", "trials", "seconds_used", "resumed_at"}


class StudyView:
    def __init__(self, *, to_stderr: bool) -> None:
        self._console = Console(stderr=to_stderr, highlight=False)
        self._started = time.monotonic()

    def step(self, text: str) -> None:
        clock = "{:>3}:{:02}".format(*divmod(int(time.monotonic() - self._started), 60))
        Console(stderr=True, highlight=False).print(
            plain(f"{clock} {text if text.startswith('torch.') else text[:1].upper() + text[1:]}", "cyan"),
            soft_wrap=True,
        )

    def show(self, study: Study, package: Path | None) -> None:
        progress, profile = study.progress, study.progress.profile
        if profile:
            self._console.print("", _targets_table(study, profile), "")
            self._show_matches(profile)
        if training := profile and profile.training:
            passes = f"Forward takes {training.forward:.0%}, backward {training.backward:.0%}"
            self._say(f"{passes} and the optimizer {training.optimizer:.0%}.")
            holders = ", ".join(
                f"{name} {_size(size)}" for name, size in training.memory.items() if size > training.peak_bytes / 100
            )
            self._say(f"The peak of memory is {_size(training.peak_bytes)}: {holders}.\n")
        if progress.plans:
            self._console.print(_plans_table(progress), "")
        for note in (*(profile.notes if profile else ()), *progress.notes):
            self._say(note, "yellow")
        if outcome := progress.outcome:
            console = Console(stderr=True, highlight=False) if outcome.result == "failed" else self._console
            console.print(plain(outcome.message, "bold red" if outcome.result == "failed" else "bold"), soft_wrap=True)
        if study.can_resume and study.settings.optimize and progress.chosen is not None:
            self._say("The same command with --resume goes on from here.")
        if package:
            self._say(f"Wrote {package}. With {package.absolute().parent} on Python's path:", "bold green")
            self._say(f"    {import_line(package.resolve().name)}\n    model = accelerate(model)")
        elif first := next((x for x in (profile.targets if profile else ()) if x.problem and not x.is_stack), None):
            self._say(f"Each target is a problem for `check` and `optimize`, such as {first.problem}")

    def _show_matches(self, profile: WorkloadProfile) -> None:
        found = ", ".join(f"{each.count} {each.operator}" for each in profile.matches)
        lines = [f"The kernel library recognises {found}."] if found else []
        lines += [f"Near miss for {each.operator} in {each.module}: {each.reason}." for each in profile.near_misses]
        if lines:
            self._say("\n".join(lines) + "\n")

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(plain(text, style), soft_wrap=True)


def _targets_table(study: Study, profile: WorkloadProfile) -> Table:
    kept = {each.target for each in study.progress.kept}
    table = Table("Target", "Share", "Instances", "Calls", "At most", "Kept" * study.settings.optimize, box=None)
    for depth, each in profile.nested():
        figures = (f"{each.share:.1%}", str(each.instances), f"{each.calls:,}", f"{each.most_gain:.2f}x")
        table.add_row(plain("  " * depth + each.name), *figures, "yes" * (each.name in kept))
    table.add_row("Outside the model", f"{profile.outside_model:.1%}", style="dim")
    return table


def _plans_table(progress: StudyProgress) -> Table:
    table = Table(
        "Plan", "One run", "Against eager", "Peak" * any(each.peak_bytes for each in progress.plans), "", box=None
    )
    for each in sorted(progress.plans, key=lambda each: each.seconds or math.inf):
        figures = (
            f"{each.seconds * 1e3:.4g} ms" if each.seconds else "",
            f"{each.speedup.ratio:.2f}x" if each.speedup else "",
        )
        table.add_row(
            each.name,
            *figures,
            _size(each.peak_bytes),
            plain(each.reason[:300]),
            style="bold" if each.name == progress.plan else "",
        )
    return table


def _size(byte_count: int | None) -> str:
    return (
        ""
        if byte_count is None
        else f"{byte_count / 2**30:.2f} GiB"
        if byte_count > 2**27
        else f"{byte_count / 2**20:.3g} MiB"
    )


def study_as_json(gateway: Gateway, study: Study, path: Path | None) -> dict[str, Any]:
    """As for one run, with the attempts and spend of all its runs. `best` is that of the first kept target."""
    progress, outcome = study.progress, study.progress.outcome or Outcome(ending="error", message="")
    runs = {each.run: gateway.runs.get(each.run).outcome or outcome for each in progress.decisions if each.run}
    parts = {run: run_as_json(run, ended, all_entries(gateway.runs, run), None) for run, ended in runs.items()}
    whole = run_as_json(study.id, outcome, [], path)
    for name in ("attempts", "skipped", "tokens", "dollars"):
        whole[name] = sum((part[name] for part in parts.values()), whole[name])
    whole["best"] = next((parts[each.run]["best"] for each in progress.kept if each.run), None)
    facts = progress.model_dump(mode="json", exclude=_NOT_FOR_JSON)
    return whole | facts | {"kept": [each.class_name for each in progress.kept]}
