"""`kernelloop doctor`: what this machine can judge, and how to fix what it cannot."""

import json
import sys
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..flags import AsJson

if TYPE_CHECKING:
    from ..actions.doctor import Finding

app = typer.Typer(add_completion=False)

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the compiler, CUDA toolkit, GPUs, sandbox and database. Exits with 1 if something is broken."""
    from ..actions.doctor import examine

    findings = examine()
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
    elif sys.stdout.isatty():
        _show(findings)
    else:
        for part, state, detail, fix in findings:
            print(f"{part:13} {state:8} {detail}" + (f" Fix: {fix}" if fix else ""))
    raise typer.Exit(any(finding.state == "broken" for finding in findings))


def _show(findings: list["Finding"]) -> None:
    table = Table.grid(padding=(0, 2))
    for overflow in ("ignore", "ignore", "fold"):
        table.add_column(overflow=overflow, no_wrap=overflow == "ignore")
    for part, state, detail, fix in findings:
        table.add_row(part, Text(state, _COLOURS[state]), Text(f"{detail}\nFix: {fix}" if fix else detail))
    Console().print(table)
