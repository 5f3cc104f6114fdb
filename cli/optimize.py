"""`kernelloop optimize`: the loop, from the command line."""

import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from ..agent.export import kernel_file_name, package_name
from ..agent.ledger import Entry, Ledger, Outcome
from ..agent.loop import check_can_run, run_loop
from ..agent.settings import HostSettings, RunSettings
from ..problems.catalog import read_candidate
from ..problems.errors import InvalidCandidate, ProblemError
from ..problems.spec import Problem
from ..sandbox.options import Options
from ..service.errors import Unavailable
from ..service.gateway import Gateway, open_gateway
from . import judging_options as flags
from .run_view import RunView, run_as_json

app = typer.Typer(add_completion=False)
_EXIT_CODES = {"refused": 2, "error": 3, "stopped": 130}


def _flag(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_WHO, _LIMITS, _SEARCH, _REQUESTS = "Who proposes", "Limits", "Search", "Requests to the model"


@app.command()
def optimize(
    problem: flags.ProblemArgument,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: kernelloop-out/PROBLEM.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with your latest run on this problem.")] = False,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Go on with this run.")] = None,
    device: flags.Device = "auto",
    timeout: flags.Timeout = flags.DEFAULT_TIMEOUT,
    require_custom_kernel: flags.RequireCustomKernel = False,
    eager_only: Annotated[bool, typer.Option("--eager-only", help="Do not time torch.compile at the end.")] = False,
    server: flags.Server = None,
    as_json: flags.AsJson = False,
    model: Annotated[str | None, _flag(_WHO, "openai/NAME or anthropic/NAME. Default: no model.")] = None,
    base_url: Annotated[str | None, _flag(_WHO, "The model's endpoint, ending in /v1.", metavar="URL")] = None,
    command: Annotated[str | None, _flag(_WHO, "A shell command that reads a prompt and writes a reply.")] = None,
    start_from: Annotated[Path | None, _flag(_WHO, "Start from your own kernel.", "--from", metavar="FILE")] = None,
    backend: Annotated[str | None, _flag(_WHO, "cuda, triton or cpp.")] = None,
    prompts: Annotated[Path | None, _flag(_WHO, "Templates that replace ours.", metavar="DIR")] = None,
    attempts: Annotated[int | None, _flag(_LIMITS, "Proposals. With a model and no other limit: 20.")] = None,
    seconds: Annotated[float | None, _flag(_LIMITS, "Time for the search.")] = None,
    tokens: Annotated[int | None, _flag(_LIMITS, "Input and output tokens.")] = None,
    dollars: Annotated[float | None, _flag(_LIMITS, "Needs both prices.")] = None,
    input_price: Annotated[float | None, _flag(_LIMITS, "Dollars for a million input tokens.")] = None,
    output_price: Annotated[float | None, _flag(_LIMITS, "Dollars for a million output tokens.")] = None,
    target: Annotated[float | None, _flag(_LIMITS, "Stop at this speed-up over eager.")] = None,
    plateau: Annotated[int | None, _flag(_LIMITS, "Stop after this many proposals without a gain.")] = None,
    parallel: Annotated[int | None, _flag(_SEARCH, "Proposals underway at once. Default: 3.")] = None,
    beam: Annotated[int | None, _flag(_SEARCH, "How many of the best are refined. Default: 3.")] = None,
    repairs: Annotated[int | None, _flag(_SEARCH, "Tries at repairing one failure. Default: 2.")] = None,
    counters: Annotated[bool, _flag(_SEARCH, "Show the model Nsight Compute's counters.", "--counters")] = False,
    reply_tokens: Annotated[int | None, _flag(_REQUESTS, "The cap on one reply. Default: 16000.")] = None,
    reply_tokens_field: Annotated[str | None, _flag(_REQUESTS, "max_tokens or max_completion_tokens.")] = None,
    prompt_tokens: Annotated[int | None, _flag(_REQUESTS, "Shorten prompts to this. Default: 24000.")] = None,
    reply_seconds: Annotated[float | None, _flag(_REQUESTS, "The deadline for one reply. Default: 900.")] = None,
    temperature: Annotated[float | None, _flag(_REQUESTS, "Sent only if set.")] = None,
    effort: Annotated[str | None, _flag(_REQUESTS, "Reasoning effort, such as high.")] = None,
    rng: flags.Rng = None,
    tolerance: flags.Tolerances = None,
    allow_tf32: flags.AllowTf32 = None,
    precision: flags.Precision = None,
    size: flags.Sizes = None,
    backward: flags.Backward = False,
    candidate_class: flags.CandidateClass = "ModelNew",
) -> None:
    """Search for a faster kernel, confirm the winner on new inputs, and write it to DIR/kernel.py.

    Exits with 0 whether or not there is a gain, 2 if the problem or set-up is at fault, 3 on a failure, 130 if stopped.
    """
    given = {name: value for name, value in locals().items() if name in RunSettings.model_fields and value is not None}
    try:
        options = flags.make_options(
            device=device,
            timeout=timeout,
            baselines=["eager"] if eager_only else ["eager", "compile"],
            require_custom_kernel=require_custom_kernel,
            counters=counters,
            rng=rng,
            tolerances=tolerance,
            allow_tf32=allow_tf32,
            precision=precision,
            sizes=size,
            backward=backward,
            candidate_class=candidate_class,
        )
        given |= {"start_from": _read(start_from)} if start_from else {}
        host = HostSettings(base_url, command, prompts)
        with open_gateway(server, warm=True, device=options.device) as gateway:
            found = gateway.find_problem(problem)
            folder = _usable(out or Path("kernelloop-out", package_name(found.name)))
            run = run or (_latest_run(gateway, found) if resume else None)
            ledger = _resumed(gateway, run, found, given, options, host) if run else None
            outcome = _carry_out(
                gateway, ledger or _started(gateway, found, given, options, host), host, folder, as_json
            )
    except (ProblemError, Unavailable) as error:
        if as_json:
            ending = "error" if isinstance(error, Unavailable) else "refused"
            print(json.dumps(run_as_json(None, Outcome(ending=ending, message=str(error)), [], None)))
        raise
    raise typer.Exit(_EXIT_CODES.get(outcome.ending, 0))


def _carry_out(gateway: Gateway, ledger: Ledger, host: HostSettings, folder: Path, as_json: bool) -> Outcome:
    with RunView(ledger, gateway.url, to_stderr=as_json) as view, _stop_on_signal() as stop:
        outcome = run_loop(ledger, stop=stop, host=host, observer=view)
    entries = ledger.entries()
    winner = next((entry for entry in entries if outcome.best and entry.attempt == outcome.best), None)
    path = winner and _write_winner(winner, folder)
    view.show_outcome(outcome, entries, winner, path)
    if as_json:
        print(json.dumps(run_as_json(ledger.run_id, outcome, entries, path)))
    return outcome


def _started(gateway: Gateway, problem: Problem, given: dict[str, Any], options: Options, host: HostSettings) -> Ledger:
    settings = _settings(given | {"options": options})
    check_can_run(settings, host)
    return gateway.start_run(problem, settings)


def _resumed(
    gateway: Gateway, run_id: str, problem: Problem, given: dict[str, Any], options: Options, host: HostSettings
) -> Ledger:
    """The run keeps the settings that are not given again. How it judges cannot change, or its times would not rank."""
    run = gateway.runs.get(run_id)
    if run.problem_id != gateway.problem_id(problem) and gateway.problem(run.problem_id).digest != problem.digest:
        raise ProblemError(f"Run {run.id} is about another problem: {run.problem}.")
    asked = options.model_dump(exclude_defaults=True, exclude={"baselines", "timeout", "device", "counters"})
    if changed := [name for name in asked if getattr(options, name) != getattr(run.settings.options, name)]:
        raise ProblemError(f"Run {run.id} was judged with another {changed[0]}. Start a new run to change that.")
    kept = dict(run.settings) | ({"model": None} if host.command else {})
    free: dict[str, Any] = {"timeout": options.timeout} if options.timeout != flags.DEFAULT_TIMEOUT else {}
    free |= {"baselines": options.baselines} if "compile" not in options.baselines else {}
    free |= {"counters": True} if options.counters else {}
    kept["options"] = run.settings.options.model_copy(update=free)
    settings = _settings(kept | given)
    if run.tokens and settings.model is None and host.command is None:
        raise ProblemError(f"Run {run.id} asked a command, and commands are not stored. Give --command again.")
    check_can_run(settings, host)
    return gateway.resume_run(run.id, settings)


def _latest_run(gateway: Gateway, problem: Problem) -> str:
    if (run_id := gateway.latest_run(problem)) is None:
        raise ProblemError(f"There is no run on {problem.name} to resume. Has the problem changed since?")
    return run_id


def _settings(values: dict[str, Any]) -> RunSettings:
    try:
        return RunSettings(**values)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise ProblemError(f"Cannot start: {first['msg'].removeprefix('Value error, ')}.", "bad_option") from None
        flag = str(first["loc"][0]).replace("_", "-")
        reason = "use openai/NAME or anthropic/NAME" if flag == "model" else first["msg"]
        raise ProblemError(f"--{flag} cannot be {first['input']!r}: {reason}.", "bad_option") from None


def _read(path: Path) -> str:
    try:
        return read_candidate(path)
    except InvalidCandidate as error:
        raise ProblemError(f"Cannot start from {path}. {error}", error.code) from None


def _usable(folder: Path) -> Path:
    """Found out now, and not after the search. The folder is made only when there is a winner."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ProblemError(f"The winner could not be written to {folder}: {nearest} is not a writable folder.")
    return folder


def _write_winner(winner: Entry, folder: Path) -> Path:
    assert winner.proposal.source is not None and winner.verdict is not None
    path = folder / kernel_file_name(winner.proposal.source, winner.verdict)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(winner.proposal.source.encode())
    except OSError as error:
        raise ProblemError(f"Cannot write {path}: {error.strerror}. Run: kernelloop export {winner.attempt}") from None
    return path


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C lets the run save what has arrived. A second one does not wait."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
