"""`kernelloop mcp`: tools for a coding agent, over standard input and output."""

from typing import Annotated

import typer

from kernelloop import settings

from .. import flags

app = typer.Typer(add_completion=False)


@app.command()
def mcp(
    problem: Annotated[str | None, typer.Option(help="The problem for calls that name none.")] = None,
    device: flags.DeviceFlag = "auto",
    target_gpu: flags.TargetGpuFlag = None,
    timeout: flags.Timeout = None,
    require_custom_kernel: flags.RequireCustomKernel = False,
    server: flags.ServerFlag = None,
    rng: flags.Rng = None,
    tolerance: flags.Tolerances = None,
    rank: flags.RankFlag = "call",
    allow_tf32: flags.AllowTf32 = None,
    allow_reused_outputs: flags.AllowReusedOutputs = False,
    precision: flags.PrecisionFlag = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
    weights: flags.WeightsFlag = "seed",
) -> None:
    """Give a coding agent compile_kernel and other tools, over the Model Context Protocol."""
    from ...sandbox.isolation.layers import require_confined_files
    from ...service.library.connect import open_gateway
    from ...service.mcp.server import make_server
    from ...service.workloads.calling import is_elsewhere

    options = flags.make_options(
        device=device,
        target_gpu=target_gpu or settings.target_gpu(),
        timeout=timeout,
        rank=rank,
        require_custom_kernel=require_custom_kernel,
        rng=rng,
        tolerances=tolerance,
        allow_tf32=allow_tf32,
        allow_reused_outputs=allow_reused_outputs,
        precision=precision,
        sizes=size,
        backward=backward,
        weights=weights,
    )
    with open_gateway(server, warm=True, device=options.device) as gateway:
        if gateway.url is None:
            require_confined_files("a model")
        if problem is not None:
            gateway.find_problem(problem)  # A misspelt name fails at the start, where the user sees it.
        make_server(gateway, problem, options, is_elsewhere=is_elsewhere(server)).run()
