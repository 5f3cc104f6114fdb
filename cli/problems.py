"""`kernelloop problems`: list, read, audit, start and register problems."""

import json
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from ..problems import catalog
from ..problems.errors import ProblemError
from ..problems.problem_sets import find_problem_set
from ..problems.spec import Problem
from ..sandbox.verdict import Notice, ProblemReport
from ..service.gateway import open_gateway
from . import judging_options as flags
from .judging_options import AsJson, ProblemArgument, Server
from .verdict_view import plain

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Work with problems.")


@app.command("list")
def list_problems(
    match: Annotated[str, typer.Argument(help="Only those with this in their name or summary.")] = "",
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in and registered problems."""
    with open_gateway(server) as gateway:
        found = [each for each in gateway.problems() if match.lower() in f"{each.name} {each.summary}".lower()]
    if as_json:
        print(json.dumps({"problems": [each.model_dump(mode="json") for each in found]}))
        return
    if not found:
        print(f"No problem has {match!r} in its name or summary.")
        return
    table = Table("Name", "Version", "Format", "Summary", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for each in sorted(found, key=lambda each: (each.version is not None, _in_natural_order(each.name))):
        table.add_row(plain(each.name), str(each.version or "built in"), each.format, plain(each.summary))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@app.command()
def show(problem: ProblemArgument, server: Server = None) -> None:
    """Print a problem's source."""
    with open_gateway(server) as gateway:
        found = gateway.find_problem(problem)
    if others := sorted(found.files.keys() - {found.entry}):
        Console(stderr=True).print(plain(f"Its other files: {', '.join(others)}"))
    if sys.stdout.isatty():
        Console().print(Syntax(plain(found.source).plain, "python", theme="ansi_dark", word_wrap=True))
    else:
        sys.stdout.write(found.source)


@app.command()
def audit(
    problem: ProblemArgument,
    device: flags.Device = "auto",
    server: Server = None,
    as_json: AsJson = False,
    rng: flags.Rng = None,
    precision: flags.Precision = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
) -> None:
    """Run a problem's reference, and say whether it can tell a right kernel from a wrong one."""
    options = flags.make_options(device=device, rng=rng, precision=precision, sizes=size, backward=backward)
    try:
        with open_gateway(server) as gateway, Console(stderr=True).status("Running the reference"):
            report = gateway.describe(gateway.find_problem(problem), options)
    except ProblemError as error:
        report = ProblemReport(error=Notice(code=error.code, message=str(error)))
    if as_json:
        print(report.model_dump_json())
    else:
        _show_report(report)
    if report.error:
        raise typer.Exit(2)


@app.command()
def new(path: Annotated[Path, typer.Argument(help="The file to write, or a folder for its problem.py.")]) -> None:
    """Write a problem to start from."""
    file = path if path.suffix == ".py" else path / "problem.py"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as opened:
            opened.write(catalog.starting_point())
    except OSError as error:
        raise ProblemError(f"Cannot write {file}: {error.strerror}.") from None
    print(f"Wrote {file}. Put your code in it, then run:")
    for command in ("problems audit", "optimize"):
        print(f"  kernelloop {command} {shlex.quote(str(path))}")


@app.command("import")
def import_problems(
    path: Annotated[Path, typer.Argument(exists=True, help="A checkout of a problem set, or one problem.")],
    name: Annotated[str | None, typer.Option(help="The name to give one problem.")] = None,
    server: Server = None,
    as_json: AsJson = False,
) -> None:
    """Register a KernelBench, robust-kbench or GPU MODE checkout, or one problem, so that names stand for them."""
    members = find_problem_set(path) if path.is_dir() else {}
    if members and name:
        raise ProblemError(f"--name is for one problem, and {path} holds {len(members)}.")
    problems, skipped = _read_set(members) if members else ([_read(path, name)], {})
    with open_gateway(server) as gateway:
        progress = track(problems, "Registering", console=Console(stderr=True), disable=not sys.stderr.isatty())
        names = [gateway.add_problem(problem).name for problem in progress]
    if as_json:
        print(json.dumps({"imported": names, "skipped": skipped}))
    else:
        for member, reason in skipped.items():
            Console(stderr=True, soft_wrap=True).print(plain(f"Skipped {member}: {reason}"))
        shown = names if len(names) <= 4 else [*names[:2], "...", names[-1]]
        print(f"Imported {len(names)} of {len(names) + len(skipped)}: {', '.join(shown)}")
    if not names:
        raise typer.Exit(2)


def _read(path: Path, name: str | None) -> Problem:
    problem = catalog.resolve_problem(str(path.absolute()))
    return problem.model_copy(update={"name": name}) if name else problem


def _read_set(members: dict[str, Path]) -> tuple[list[Problem], dict[str, str]]:
    problems, skipped = [], {}
    for name, path in members.items():
        try:
            problems.append(_read(path, name))
        except ProblemError as error:
            skipped[name] = str(error)
    return problems, skipped


def _show_report(report: ProblemReport) -> None:
    console = Console()
    draws = [f"{draw.count} x {draw.operator}{tuple(draw.shape)}" for draw in report.draws]
    slowest = sorted(report.kernels, key=lambda kernel: -kernel.total_us)[:8]
    rows = {
        "Device": [report.environment.hardware] if report.environment else [],
        "Cases": report.cases,
        "Inputs": report.inputs,
        "Outputs": report.outputs,
        "State": ["changes from call to call"] if report.stateful else [],
        "Draws": [*draws, f"judged by {report.rng}"] if report.rng else [],
        "Profile": [f"{each.total_us:,.1f} us in {each.launches} x {each.name[:70]}" for each in slowest],
    }
    table = Table.grid(padding=(0, 2))
    for label, lines in rows.items():
        if lines:
            table.add_row(Text(label, "bold"), plain("\n".join(lines)))
    console.print(table)
    for notice in report.warnings:
        console.print(Text(f"{notice.code}: ", "yellow") + plain(notice.message))
    if report.error:
        console.print(Text(f"{report.error.code}: ", "red") + plain(report.error.message))
    elif not report.warnings:
        console.print(Text("The audit found nothing wrong.", "green"))


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name.lower())
