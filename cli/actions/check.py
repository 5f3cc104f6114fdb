"""What `kernelloop check` does with its arguments."""

import json
import os
from pathlib import Path
from typing import Any

from rich.console import Console

from kernelloop.errors import KernelloopError, Unavailable

from ...agent.case_names import CaseNames
from ...agent.prompts.guidance import comparison
from ...problems.formats.traces.writing import workloads_of
from ...problems.source.catalog import read_candidate, resolve_problem
from ...problems.spec import Problem
from ...sandbox.options import Options
from ...sandbox.verdict import Verdict, verdict_for
from ...service.library.connect import open_gateway
from ...service.records.attempts import Details
from .. import flags
from ..views.verdict import plain, show_verdict
from .traces import append_traces, read_score_times, score_of

_STAGES = {"build": "Building", "wait": "Waiting for the device", "check": "Checking", "time": "Timing"}


def judge_and_show(
    problem: str,
    candidate: Path,
    judging: dict[str, Any],
    *,
    server: str | None,
    parent: str | None,
    as_json: bool,
    show_output: bool,
    trace: Path | None = None,
    score_times: Path | None = None,
) -> int:
    """Judges one candidate and prints the verdict. Returns the exit code. A bad flag or file is a verdict too."""
    attempt_id, score, names = None, {}, None
    try:
        options, source = flags.make_options(**judging), read_candidate(candidate)
        definition = _definition(problem, server) if trace or score_times else None
        times = definition and score_times and read_score_times(score_times, definition)
        attempt_id, verdict, names = _judge(problem, source, options, server, parent)
        score = {"sol_score": score_of(verdict, times)} if times else {}
        if definition and trace:
            append_traces(trace, definition, source, candidate.stem, verdict)
    except KernelloopError as error:
        # Scripts rely on this command having one code for every way of being unavailable.
        verdict = verdict_for(Unavailable(str(error)) if isinstance(error, Unavailable) else error)
    if as_json:
        print(json.dumps({**json.loads(verdict.model_dump_json()), "attempt": attempt_id, **score}))
    else:
        _show(names.in_verdict(verdict) if names else verdict, attempt_id, show_output)
        if score.get("sol_score") is not None:
            print(f"Speed-of-light score: {score['sol_score']:.3f}")
    return verdict.exit_code


def _definition(name: str, server: str | None) -> Problem:
    with open_gateway(server) as gateway:
        workloads_of(problem := gateway.find_problem(name))
    return problem


def _judge(
    name: str, source: str, options: Options, server: str | None, parent: str | None
) -> tuple[str, Verdict, CaseNames]:
    # A mistake in a file is reported before torch is imported or a server is asked.
    problem = resolve_problem(name, source) if os.path.exists(name) else None  # noqa: PTH110 - takes any length
    with Console(stderr=True).status("Starting") as status, open_gateway(server, device=options.device) as gateway:
        problem = problem or gateway.find_problem(name)
        attempt = gateway.judge(
            problem,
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
    return attempt.id, verdict, CaseNames(problem)


def _show(verdict: Verdict, attempt_id: str | None, show_output: bool) -> None:
    console = Console(highlight=False)
    show_verdict(verdict, console)
    if attempt_id:
        console.print(plain(f"attempt {attempt_id}", "dim"))
    if verdict.output and show_output:
        console.print(plain(f"\n{verdict.output}"), soft_wrap=True)
    elif verdict.output:
        console.print(plain("The candidate printed something: see it with --show-output.", "dim"))
