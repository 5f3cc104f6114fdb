"""`kernelloop check`: one verdict."""

from pathlib import Path
from typing import Annotated

import typer

from kernelloop import settings

from .. import flags

app = typer.Typer(add_completion=False)


@app.command()
def check(
    problem: flags.ProblemArgument,
    candidate: Annotated[Path, typer.Argument(help="The candidate's file or folder.")],
    device: flags.DeviceFlag = "auto",
    target_gpu: flags.TargetGpuFlag = None,
    timeout: flags.Timeout = None,
    as_json: flags.AsJson = False,
    rank: flags.RankFlag = "call",
    server: flags.ServerFlag = None,
    baseline: Annotated[list[str] | None, typer.Option(help="`compile` also times torch.compile.")] = None,
    build: flags.Build = "fast",
    stop_after: Annotated[str | None, typer.Option(help="build or check.")] = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run under compute-sanitizer.")] = False,
    counters: Annotated[bool, typer.Option("--counters", help="Also read Nsight Compute's counters.")] = False,
    require_custom_kernel: flags.RequireCustomKernel = False,
    seed: Annotated[int | None, typer.Option(help="Replay the inputs of an earlier verdict.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="The attempt that this one changes.")] = None,
    show_output: Annotated[bool, typer.Option("--show-output", help="Show what the candidate printed.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Append flashinfer-bench traces to it.")] = None,
    score_times: Annotated[Path | None, typer.Option(metavar="FILE", help="For the speed-of-light score.")] = None,
    rng: flags.Rng = None,
    tolerance: flags.Tolerances = None,
    allow_tf32: flags.AllowTf32 = None,
    allow_reused_outputs: flags.AllowReusedOutputs = False,
    precision: flags.PrecisionFlag = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
    candidate_class: flags.CandidateClass = "ModelNew",
    weights: flags.WeightsFlag = "seed",
) -> None:
    """Judge one candidate against a problem.

    Exits with 0 if correct, 1 if the candidate is at fault, 2 if the problem is, 3 if kernelloop is, 4 if only built.
    """
    from ..actions.check import judge_and_show

    judging = {
        "device": device,
        "target_gpu": target_gpu or settings.target_gpu(),
        "timeout": timeout,
        "rank": rank,
        "baselines": ["eager", *(baseline or [])],
        "build": build,
        "stop_after": stop_after,
        "sanitize": sanitize,
        "counters": counters,
        "require_custom_kernel": require_custom_kernel,
        "seed": seed,
        "rng": rng,
        "tolerances": tolerance,
        "allow_tf32": allow_tf32,
        "allow_reused_outputs": allow_reused_outputs,
        "precision": precision,
        "sizes": size,
        "backward": backward,
        "candidate_class": candidate_class,
        "weights": weights,
    }
    code = judge_and_show(
        problem,
        candidate,
        judging,
        server=server,
        parent=parent,
        as_json=as_json,
        show_output=show_output,
        trace=trace,
        score_times=score_times,
    )
    raise typer.Exit(code)
