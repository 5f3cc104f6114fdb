"""`kernelloop tokens`: run on the server's machine, with the server's database."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from sqlalchemy import Connection

app = typer.Typer(
    add_completion=False, rich_markup_mode=None, no_args_is_help=True, help="Make, list and revoke access tokens."
)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="Whose it is. Attempts carry this name.")],
    role: Annotated[Literal["read", "submit", "admin"], typer.Option(help="What it may do.")] = "submit",
) -> None:
    """Make a token and print it. Only its hash is kept."""
    from ....service.store import tokens

    with _transaction() as connection:
        token = tokens.create(connection, name, role)
    print(f"The {role} token for {name}. It cannot be shown again.", file=sys.stderr)
    print(token)


@app.command("list")
def list_tokens() -> None:
    """Show each token's name, role and state."""
    from ....service.store import tokens

    with _transaction() as connection:
        found = tokens.listed(connection)
    for token in found:
        revoked = f", revoked {token.revoked_at:%Y-%m-%d}" if token.revoked_at else ""
        width = max(len(each.name) for each in found)
        print(f"{token.name:{width}}  {token.role:6}  made {token.created_at:%Y-%m-%d}{revoked}")
    if not found:
        print("There are none. Make one with `kernelloop tokens create NAME`.", file=sys.stderr)


@app.command()
def revoke(name: str) -> None:
    """Stop a token from working. Once this returns, no server takes it."""
    from ....service.store import tokens

    with _transaction() as connection:
        tokens.revoke(connection, name)
    time.sleep(tokens.TRUSTED_SECONDS)
    print(f"Revoked {name}.")


@contextlib.contextmanager
def _transaction() -> Iterator["Connection"]:
    from ....service.store.db.database import Database

    with contextlib.closing(Database()) as database, database.write() as connection:
        yield connection
