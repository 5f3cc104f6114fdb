"""`kernelloop skill`: the knowledge pages, as a skill for coding agents."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(add_completion=False)


@app.command()
def skill(
    folder: Annotated[Path, typer.Argument(help="Where your agent looks for skills.")] = Path(".claude/skills"),
) -> None:
    """Write the pages on kernel techniques, with their examples, to FOLDER/kernelloop."""
    from ...agent.knowledge.library import install_skill

    print(f"Wrote {install_skill(folder)}.")
