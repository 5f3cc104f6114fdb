"""`kernelloop bench`: judges every sample of a KernelBench run folder."""

from pathlib import Path
from typing import Annotated

import typer

from .. import flags

app = typer.Typer(add_completion=False)


@app.command()
def bench(
    run: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A KernelBench run folder.")],
    kernelbench: Annotated[
        Path | None,
        typer.Option(exists=True, help="The checkout with the problems. Default: the one around RUN, or the imported."),
    ] = None,
    level: Annotated[int | None, typer.Option(help="Needed if the folder holds several levels.")] = None,
    out: Annotated[Path | None, typer.Option(file_okay=False, help="Where the results go. Default: RUN.")] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Attempts to keep queued or running.")] = 32,
    device: flags.DeviceFlag = "auto",
    timeout: flags.Timeout = None,
    server: flags.ServerFlag = None,
    as_json: flags.AsJson = False,
    require_custom_kernel: flags.RequireCustomKernel = False,
    tolerance: flags.Tolerances = None,
    allow_tf32: flags.AllowTf32 = None,
    allow_reused_outputs: flags.AllowReusedOutputs = False,
    precision: flags.PrecisionFlag = None,
    candidate_class: flags.CandidateClass = "ModelNew",
) -> None:
    """Judge every sample, write eval_results.json and print fast_p. Run it again to go on after a stop."""
    from ...problems.source.run_folder import generated_precision
    from ..actions.bench import judge_folder

    options = flags.make_options(
        device=device,
        timeout=timeout,
        require_custom_kernel=require_custom_kernel,
        tolerances=tolerance,
        allow_tf32=allow_tf32,
        allow_reused_outputs=allow_reused_outputs,
        precision=precision or generated_precision(run),
        candidate_class=candidate_class,
    )
    code = judge_folder(
        run, options, kernelbench=kernelbench, level=level, out=out, jobs=jobs, server=server, as_json=as_json
    )
    raise typer.Exit(code)
