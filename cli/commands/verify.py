"""`kernelloop verify`."""

import json
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def verify(
    attempt_id: Annotated[str, typer.Argument(metavar="ID", help="The attempt to measure again.")],
    server: Annotated[str | None, typer.Option(metavar="URL", help="The server that has it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure an attempt again, on new inputs and the same hardware, and record whether it held.

    Exits with 0 if it held, 1 if it did not, and 3 if it could not be measured.
    """
    from rich.console import Console

    from ...service.library.connect import open_gateway

    progress = Console(stderr=True)
    with open_gateway(server) as gateway, progress.status("Waiting for a worker") as status:
        again = gateway.wait(gateway.verify(attempt_id).id, on_stage=lambda stage: status.update(f"Stage: {stage}"))
        original = gateway.get(again.verifies or attempt_id)
    result = next(each for each in original.verifications if each.attempt == again.id)
    if as_json:
        verdict = json.loads(again.model_dump_json())["verdict"]
        print(json.dumps(dict(result) | {"id": original.id, "evidence": original.evidence, "verdict": verdict}))
    else:
        from ..views.verdict import show_verdict

        if again.verdict is not None:
            show_verdict(again.verdict, Console())
        headline = {True: "It held.", False: "It did not hold.", None: "Undecided."}[result.held]
        print(f"\n{headline} {result.reason}\nThe evidence for {original.id} is now: {original.evidence}.")
    raise typer.Exit({True: 0, False: 1, None: 3}[result.held])
