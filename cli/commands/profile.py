"""`kernelloop profile`: where a whole model's time goes."""

from pathlib import Path
from typing import Annotated

import typer

from .. import flags

app = typer.Typer(add_completion=False)


@app.command()
def profile(
    workload: Annotated[str, typer.Argument(help="A file with get_model() and run(model), or an imported one's name.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: kernelloop-out/WORKLOAD_targets.")] = None,
    device: flags.DeviceFlag = "auto",
    timeout: Annotated[float | None, typer.Option(metavar="S", help="Seconds for one run. Default: 180.")] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Call run(model) with gradients on.")] = False,
    allow_read: flags.AllowRead = None,
    server: flags.ServerFlag = None,
    as_json: flags.AsJson = False,
) -> None:
    """Run a workload, rank its modules by their share of the time, and write a problem for each under DIR."""
    from ..actions.workloads import profile_workload

    options = flags.make_options(device=device, timeout=timeout, backward=backward)
    raise typer.Exit(profile_workload(workload, options, out, allow_read or [], server, as_json=as_json))
