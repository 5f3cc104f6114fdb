"""`kernelloop check`: one verdict."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ..agent.guidance import comparison
from ..problems.catalog import read_candidate, resolve_problem
from ..problems.errors import InvalidCandidate, ProblemError
from ..sandbox.options import Options
from ..sandbox.verdict import Verdict
from ..service.errors import Unavailable
from ..service.gateway import open_gateway
from ..service.records import Details
from . import judging_options as flags
from .verdict_view import plain, show_verdict

app = typer.Typer(add_completion=False)
_STAGES = {"build": "Building", "wait": "Waiting for the device", "check": "Checking", "time": "Timing"}


@app.command()
def check(
    problem: flags.ProblemArgument,
    candidate: Annotated[Path, typer.Argument(help="The candidate's file.")],
    device: flags.Device = "auto",
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT,
    as_json: flags.AsJson = False,
    server: flags.Server = None,
    baseline: Annotated[list[str] | None, typer.Option(help="`compile` also times torch.compile.")] = None,
    build: flags.Build = "fast",
    stop_after: Annotated[str | None, typer.Option(help="build or check.")] = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Also run under compute-sanitizer.")] = False,
    counters: Annotated[bool, typer.Option("--counters", help="Also read Nsight Compute's counters.")] = False,
    require_custom_kernel: flags.RequireCustomKernel = False,
    seed: Annotated[int | None, typer.Option(help="Replay the inputs of an earlier verdict.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="The attempt that this one changes.")] = None,
    show_output: Annotated[bool, typer.Option("--show-output", help="Show what the candidate printed.")] = False,
    rng: flags.Rng = None,
    tolerance: flags.Tolerances = None,
    allow_tf32: flags.AllowTf32 = None,
    precision: flags.Precision = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
    candidate_class: flags.CandidateClass = "ModelNew",
) -> None:
    """Judge one candidate against a problem.

    Exits with 0 if correct, 1 if the candidate is at fault, 2 if the problem is, 3 if kernelloop is, 4 if only built.
    """
    attempt_id = None
    try:
        options = flags.make_options(
            device=device,
            timeout=timeout,
            baselines=["eager", *(baseline or [])],
            build=build,
            stop_after=stop_after,
            sanitize=sanitize,
            counters=counters,
            require_custom_kernel=require_custom_kernel,
            seed=seed,
            rng=rng,
            tolerances=tolerance,
            allow_tf32=allow_tf32,
            precision=precision,
            sizes=size,
            backward=backward,
            candidate_class=candidate_class,
        )
        attempt_id, verdict = _judge(problem, read_candidate(candidate), options, server, parent)
    except InvalidCandidate as error:
        verdict = Verdict(status="invalid", code=error.code, feedback=str(error))
    except ProblemError as error:
        verdict = Verdict(status="problem_error", code=error.code, feedback=str(error))
    except Unavailable as error:
        verdict = Verdict(status="infra_error", code="unavailable", feedback=str(error))
    if as_json:
        print(json.dumps({**json.loads(verdict.model_dump_json()), "attempt": attempt_id}))
    else:
        _show(verdict, attempt_id, show_output)
    raise typer.Exit(verdict.exit_code)


def _judge(name: str, source: str, options: Options, server: str | None, parent: str | None) -> tuple[str, Verdict]:
    problem = resolve_problem(name, source) if os.path.exists(name) else None  # noqa: PTH110 - takes any length
    with Console(stderr=True).status("Starting") as status, open_gateway(server, device=options.device) as gateway:
        attempt = gateway.judge(
            problem or gateway.find_problem(name),
            source,
            options,
            Details(parent=parent),
            on_stage=lambda stage: status.update(_STAGES[stage]),
        )
        earlier = gateway.get(parent).verdict if parent else None
    verdict = attempt.verdict
    assert verdict
    if earlier:
        verdict = verdict.model_copy(update={"feedback": f"{verdict.feedback}\n{comparison(verdict, earlier)}"})
    return attempt.id, verdict


def _show(verdict: Verdict, attempt_id: str | None, show_output: bool) -> None:
    console = Console(highlight=False)
    show_verdict(verdict, console)
    if attempt_id:
        console.print(plain(f"attempt {attempt_id}", "dim"))
    if verdict.output and show_output:
        console.print(plain(f"\n{verdict.output}"), soft_wrap=True)
    elif verdict.output:
        console.print(plain("The candidate printed something: see it with --show-output.", "dim"))
