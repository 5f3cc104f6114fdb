"""`kernelloop attempts`: dump and prune what has been recorded."""

import contextlib
import re
import time
from typing import Annotated

import typer

app = typer.Typer(
    add_completion=False, rich_markup_mode=None, no_args_is_help=True, help="Dump and prune recorded attempts."
)

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@app.command()
def dump(
    problem: Annotated[str | None, typer.Option(help="A problem's name or id.")] = None,
    status: Annotated[str | None, typer.Option(help="Such as correct, or failed.")] = None,
    tag: Annotated[str | None, typer.Option(help="A technique, such as shared-memory.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID")] = None,
    batch: Annotated[str | None, typer.Option(metavar="ID")] = None,
    source: Annotated[bool, typer.Option(help="Include each candidate's source.")] = True,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Read from this server.")] = None,
) -> None:
    """Print attempts as JSON Lines, newest first, with their verdicts."""
    from pydantic import ValidationError

    from kernelloop.errors import NotFound

    from ....service.library.connect import open_gateway
    from ....service.records.attempts import AttemptFilter

    given = {"problem": problem, "status": status, "tag": tag, "label": label or [], "run": run, "batch": batch}
    try:
        where = AttemptFilter.model_validate(given)
    except ValidationError as error:
        raise typer.BadParameter(error.errors()[0]["msg"], param_hint=f"--{error.errors()[0]['loc'][0]}") from None
    with open_gateway(server) as gateway:
        cursor = None
        while True:
            page = gateway.attempts(where, cursor=cursor, limit=500)
            for summary in page.items:
                with contextlib.suppress(NotFound):  # It has been pruned since.
                    print(gateway.get(summary.id, source=source).model_dump_json(ensure_ascii=True))
            if (cursor := page.next) is None:
                return


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h or 4w.")],
    yes: Annotated[bool, typer.Option("--yes", help="Remove them. Without this, they are only counted.")] = False,
) -> None:
    """Remove old attempts from this machine's database. Leaders stay, and a run goes whole or stays whole."""
    from ....service.store import upkeep
    from ....service.store.db.database import Database

    age = re.fullmatch(r"([0-9]{1,9})([smhdw])", older_than)
    if age is None:
        raise typer.BadParameter("Give a number and one of s, m, h, d and w, such as 30d.", param_hint="--older-than")
    before = time.time() - int(age[1]) * _SECONDS[age[2]]
    with contextlib.closing(Database()) as database:
        if yes:
            print(f"Removed {upkeep.prune(database, before)} attempts from {database}.")
            return
        with database.read() as connection:
            print(f"{upkeep.count_prunable(connection, before)} attempts would be removed from {database}. Add --yes.")
