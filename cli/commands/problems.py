"""`kernelloop problems`: list, read, audit, start, register and delete problems."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from kernelloop.errors import ProblemError
from kernelloop.printing import visible

from .. import flags
from ..flags import AsJson, ProblemArgument, ServerFlag

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Work with problems.")


@app.command("list")
def list_problems(
    match: Annotated[str, typer.Argument(help="Only those with this in their name or summary.")] = "",
    server: ServerFlag = None,
    as_json: AsJson = False,
) -> None:
    """List the built-in and registered problems."""
    from ...problems.source.catalog import in_natural_order
    from ...service.library.connect import open_gateway
    from ..views.verdict import plain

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
    for each in sorted(found, key=lambda each: (each.version is not None, in_natural_order(each.name))):
        table.add_row(plain(each.name), str(each.version or "built in"), each.format, plain(each.summary))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@app.command()
def show(problem: ProblemArgument, server: ServerFlag = None) -> None:
    """Print a problem's source."""
    from rich.syntax import Syntax

    from ...service.library.connect import open_gateway
    from ..views.verdict import plain

    with open_gateway(server) as gateway:
        found = gateway.find_problem(problem)
    if others := sorted(found.files.keys() - {found.entry}):
        Console(stderr=True).print(plain(f"Its other files: {', '.join(others)}"))
    if sys.stdout.isatty():
        Console().print(Syntax(plain(found.source).plain, "python", theme="ansi_dark", word_wrap=True))
    else:
        sys.stdout.write(visible(found.source))


@app.command()
def audit(
    problem: ProblemArgument,
    device: flags.DeviceFlag = "auto",
    server: ServerFlag = None,
    as_json: AsJson = False,
    rng: flags.Rng = None,
    precision: flags.PrecisionFlag = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
) -> None:
    """Run a problem's reference, and say whether it can tell a right kernel from a wrong one."""
    from ...sandbox.verdict import EXIT_CODES, ProblemReport
    from ...service.library.connect import open_gateway
    from ..actions.problems import show_report

    options = flags.make_options(device=device, rng=rng, precision=precision, sizes=size, backward=backward)
    try:
        with open_gateway(server) as gateway, Console(stderr=True).status("Running the reference"):
            report = gateway.describe(gateway.find_problem(problem), options)
    except ProblemError as error:
        report = ProblemReport.of_failure(error)
    if as_json:
        print(report.model_dump_json(ensure_ascii=True))
    else:
        show_report(report)
    if report.error:
        raise typer.Exit(EXIT_CODES[report.error_owner or "problem"])


@app.command()
def new(path: Annotated[Path, typer.Argument(help="The file to write, or a folder for its problem.py.")]) -> None:
    """Write a problem to start from."""
    from ...problems.source import catalog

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
    path: Annotated[Path, typer.Argument(exists=True, help="A checkout of a problem set, or one problem or its zip.")],
    name: Annotated[str | None, typer.Option(help="The name to give one problem.")] = None,
    share: Annotated[bool, typer.Option("--share", help="Let every token read and use its weights and data.")] = False,
    server: ServerFlag = None,
    as_json: AsJson = False,
) -> None:
    """Register a KernelBench, robust-kbench or GPU MODE checkout, or one problem, so that names stand for them."""
    from rich.progress import track

    from ...problems.source.problem_sets import find_problem_set
    from ...service.library.connect import open_gateway
    from ..actions.problems import read_problem, read_set
    from ..views.verdict import plain

    members = find_problem_set(path) if path.is_dir() else {}
    if members and name:
        raise ProblemError(f"--name is for one problem, and {path} holds {len(members)}.")
    problems, skipped = read_set(members) if members else ([read_problem(path, name)], {})
    with open_gateway(server) as gateway:
        progress = track(problems, "Registering", console=Console(stderr=True), disable=not sys.stderr.isatty())
        added = [gateway.add_problem(problem, share=share) for problem in progress]
    names = [each.name for each in added]
    for name in (each.name for each in added if each.hides_builtin):
        print(f"{name} now means your problem, and no longer the built-in one.", file=sys.stderr)
    if as_json:
        print(json.dumps({"imported": names, "skipped": skipped}))
    else:
        for member, reason in skipped.items():
            Console(stderr=True, soft_wrap=True).print(plain(f"Skipped {member}: {reason}"))
        shown = names if len(names) <= 4 else [*names[:2], "...", names[-1]]
        print(visible(f"Imported {len(names)} of {len(names) + len(skipped)}: {', '.join(shown)}"))
    if not names:
        raise typer.Exit(2)


@app.command()
def delete(
    name: Annotated[str, typer.Argument(help="A name for all its versions, NAME@VERSION, an id, or a study's id.")],
    yes: Annotated[bool, typer.Option("--yes", help="Delete it. Without this, what would go is only counted.")] = False,
    server: ServerFlag = None,
) -> None:
    """Delete a stored problem, workload or study, with its attempts and runs, and free its data."""
    from ...service.library.connect import open_gateway
    from ...service.workloads.backend import find_study

    with open_gateway(server) as gateway:
        remove = gateway.delete_study if find_study(gateway, name) else gateway.delete_problem
        gone = remove(gateway.problem_id(name), dry_run=not yes)
    print(f"Deleted {gone}, which freed {gone.freed_bytes / 1e6:,.1f} MB." if yes else f"{gone} would go. Add --yes.")
