"""`kernelloop serve`."""

import logging
import os
from typing import Annotated

import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None)


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Judge on this Ray cluster.")] = None,
    slots: Annotated[
        int | None, typer.Option(min=0, help="Attempts in progress for each device, building or running. 0 pauses.")
    ] = None,
    max_queue: Annotated[int, typer.Option(min=1, help="Waiting attempts at which to answer 429.")] = 100_000,
    rate: Annotated[float, typer.Option(min=0.01, help="Requests a second for each token.")] = 1000,
    drain: Annotated[float, typer.Option(min=0, help="Seconds that running attempts get after SIGTERM.")] = 60,
    share_model: Annotated[
        list[str] | None, typer.Option(metavar="ORG/NAME", help="A Hugging Face model that hosted workloads may read.")
    ] = None,
) -> None:
    """Serve the API and the dashboard, and judge what is submitted on all of this machine's devices."""
    from kernelloop.errors import unwritable_home

    from ....service.logs import start_logging
    from ....service.server import main as server

    try:
        start_logging("server")
    except OSError as error:
        raise unwritable_home(error) from None
    server.serve(server.ServeSettings(host, port, slots, ray, max_queue, rate, drain, tuple(share_model or ())), _greet)
    # Hosted runs have been handed over, and their threads would otherwise keep the process alive.
    logging.shutdown()
    os._exit(0)


def _greet(url: str, token: str) -> None:
    print(f"Dashboard: {url}/login?token={token}\nAPI:       {url}/v1, with `Authorization: Bearer TOKEN`", flush=True)
