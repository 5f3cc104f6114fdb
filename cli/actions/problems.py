"""Reading and showing problems, for `kernelloop problems`."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelloop.errors import ProblemError

from ...problems.source import catalog
from ...problems.source.archives import files_in_zip, is_zip, without_top_folder
from ...problems.source.uploads import problem_of_upload
from ...problems.spec import Problem
from ...sandbox.verdict import ProblemReport
from ..views.verdict import plain


def read_problem(path: Path, name: str | None) -> Problem:
    if is_zip(path.name) and path.is_file():
        files = files_in_zip(path.name, path.open("rb"))  # Open for as long as the problem is in use.
        return problem_of_upload(name or path.stem, without_top_folder(files))
    problem = catalog.resolve_problem(str(path.absolute()))
    return problem.model_copy(update={"name": name}) if name else problem


def read_set(members: dict[str, Path]) -> tuple[list[Problem], dict[str, str]]:
    problems, skipped = [], {}
    for name, path in members.items():
        try:
            problems.append(read_problem(path, name))
        except ProblemError as error:
            skipped[name] = str(error)
    return problems, skipped


def show_report(report: ProblemReport) -> None:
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
        "Profile": [f"{each.total_us:,.1f} us in {each.launches} x {each.label[:70]}" for each in slowest],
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
