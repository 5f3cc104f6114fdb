"""`kernelloop optimize`: the loop, from the command line."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .. import flags

app = typer.Typer(add_completion=False)


def _flag(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_WHO, _LIMITS, _SEARCH, _REQUESTS = "Who proposes", "Limits", "Search", "Requests to the model"
_WORKLOAD = "For a workload"


@app.command()
def optimize(
    problem: flags.ProblemArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: kernelloop-out/PROBLEM.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with your latest run on this problem.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Go on with this run.")] = None,
    device: flags.DeviceFlag = "auto",
    timeout: flags.Timeout = None,
    require_custom_kernel: flags.RequireCustomKernel = False,
    eager_only: Annotated[bool, typer.Option("--eager-only", help="Neither time nor ship torch.compile.")] = False,
    frozen_weights: Annotated[bool, typer.Option("--frozen-weights", help="Kernels may fold the weights.")] = False,
    accept: flags.Accept = None,
    rank: flags.RankFlag = "call",
    server: flags.ServerFlag = None,
    as_json: flags.AsJson = False,
    model: Annotated[str | None, _flag(_WHO, "openai/NAME or anthropic/NAME. Default: no model.")] = None,
    base_url: Annotated[str | None, _flag(_WHO, "The model's endpoint, ending in /v1.", metavar="URL")] = None,
    api: Annotated[str | None, _flag(_WHO, "chat or responses. Default: responses at OpenAI, else chat.")] = None,
    tools: Annotated[bool | None, _flag(_WHO, "Converse with tools. Default: if it can.", "--tools/--no-tools")] = None,
    memory: Annotated[bool | None, _flag(_WHO, "Use similar problems' winners.", "--memory/--no-memory")] = None,
    command: Annotated[str | None, _flag(_WHO, "A shell command that reads a prompt and writes a reply.")] = None,
    start_from: Annotated[Path | None, _flag(_WHO, "Start from your own kernel.", "--from", metavar="FILE")] = None,
    backend: Annotated[str | None, _flag(_WHO, "cuda, triton, cute, tilelang or cpp.")] = None,
    prompts: Annotated[Path | None, _flag(_WHO, "Prompt templates that replace ours.", metavar="DIR")] = None,
    attempts: Annotated[int | None, _flag(_LIMITS, "Proposals. With a model and no other limit: 20.")] = None,
    seconds: Annotated[float | None, _flag(_LIMITS, "Time for the search, or for a workload's whole study.")] = None,
    tokens: Annotated[int | None, _flag(_LIMITS, "Input and output tokens.")] = None,
    dollars: Annotated[float | None, _flag(_LIMITS, "Needs both prices.")] = None,
    input_price: Annotated[float | None, _flag(_LIMITS, "Dollars for a million input tokens.")] = None,
    output_price: Annotated[float | None, _flag(_LIMITS, "Dollars for a million output tokens.")] = None,
    cached_price: Annotated[float | None, _flag(_LIMITS, "The same for input read from the cache.")] = None,
    cache_write_price: Annotated[float | None, _flag(_LIMITS, "The same for input written to it.")] = None,
    target: Annotated[float | None, _flag(_LIMITS, "Stop at this speed-up over eager.")] = None,
    plateau: Annotated[int | None, _flag(_LIMITS, "Stop after this many proposals without a gain.")] = None,
    parallel: Annotated[int | None, _flag(_SEARCH, "Proposals underway at once. Default: 3.")] = None,
    beam: Annotated[int | None, _flag(_SEARCH, "How many of the best are refined. Default: 3.")] = None,
    repairs: Annotated[int | None, _flag(_SEARCH, "Tries at repairing one failure. Default: 2.")] = None,
    counters: Annotated[bool, _flag(_SEARCH, "Show the model Nsight Compute's counters.", "--counters")] = False,
    reply_tokens: Annotated[int | None, _flag(_REQUESTS, "The cap on one reply. Default: 32000, and growing.")] = None,
    reply_tokens_field: Annotated[str | None, _flag(_REQUESTS, "max_tokens or max_completion_tokens.")] = None,
    prompt_tokens: Annotated[int | None, _flag(_REQUESTS, "Keep prompts and conversations within this.")] = None,
    reply_seconds: Annotated[float | None, _flag(_REQUESTS, "The deadline for one reply. Default: 900.")] = None,
    temperature: Annotated[float | None, _flag(_REQUESTS, "Sent only if set.")] = None,
    effort: Annotated[str | None, _flag(_REQUESTS, "Reasoning effort, such as high.")] = None,
    thinking: Annotated[str | None, _flag(_REQUESTS, "off, or for Anthropic adaptive or a number of tokens.")] = None,
    only: Annotated[list[str] | None, _flag(_WORKLOAD, "Work on this class. May be repeated.", metavar="CLASS")] = None,
    memory_gib: Annotated[
        float | None, _flag(_WORKLOAD, "For training: a limit on the peak memory.", metavar="GIB")
    ] = None,
    allow_read: flags.AllowRead = None,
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
    """Search for a faster kernel, confirm the winner on new inputs, and write it to DIR/kernel.py.

    For a workload, which is a file with get_model() and run(model), DIR becomes a package with accelerate(model).

    Exits with 0 whether or not there is a gain, 2 if the problem or set-up is at fault, 3 on a failure, 130 if stopped.
    """
    from ...agent.settings import HostSettings, RunSettings
    from ..actions.optimize import search
    from ..actions.workloads import WorkloadFlags

    given = {name: value for name, value in locals().items() if name in RunSettings.model_fields and value is not None}
    judging = {
        "device": device,
        "timeout": timeout,
        "rank": rank,
        "baselines": ["eager"] if eager_only else ["eager", "compile"],
        "require_custom_kernel": require_custom_kernel,
        "accept_warnings": [*(accept or []), *["folds_weights"] * frozen_weights],
        "counters": counters,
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
    host = HostSettings(base_url, command, prompts)
    whole = WorkloadFlags(only or [], frozen_weights, allow_read or [], memory_gib)
    code = search(problem, given, judging, host, whole, out=out, resume=resume, run=run, server=server, as_json=as_json)
    raise typer.Exit(code)
