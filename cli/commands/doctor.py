"""`kernelloop doctor`: what this machine can judge, and how to fix what it cannot."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelloop.errors import ProblemError
from kernelloop.printing import visible

from ..flags import AsJson

if TYPE_CHECKING:
    from ..actions.doctor import Finding

app = typer.Typer(add_completion=False)

_COLOURS = {"ok": "green", "limited": "yellow", "broken": "red"}


@app.command()
def doctor(
    as_json: AsJson = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check this model instead, in one tiny exchange with a tool.")
    ] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="The model's endpoint.")] = None,
    api: Annotated[str | None, typer.Option(help="chat or responses, for openai/NAME.")] = None,
) -> None:
    """Check the compiler, CUDA toolkit, GPUs, sandbox and database. Exits with 1 if something is broken."""
    from ..actions.doctor import examine
    from ..actions.doctor_model import examine_model

    if model is None and (base_url or api):
        raise ProblemError("--base-url and --api need --model.", "bad_option")
    findings = examine() if model is None else examine_model(model, base_url, api)
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in findings]}))
    elif sys.stdout.isatty():
        _show(findings)
    else:
        for part, state, detail, fix in findings:
            print(f"{part:13} {state:8} {visible(detail)}" + (f" Fix: {fix}" if fix else ""))
    raise typer.Exit(any(finding.state == "broken" for finding in findings))


def _show(findings: list["Finding"]) -> None:
    table = Table.grid(padding=(0, 2))
    for overflow in ("ignore", "ignore", "fold"):
        table.add_column(overflow=overflow, no_wrap=overflow == "ignore")
    for part, state, detail, fix in findings:
        table.add_row(part, Text(state, _COLOURS[state]), Text(visible(f"{detail}\nFix: {fix}" if fix else detail)))
    Console().print(table)
