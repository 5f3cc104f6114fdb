"""What `kernelloop optimize` does with its arguments: starts or resumes a run, and writes its winner."""

import hashlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kernelloop.errors import InvalidCandidate, KernelloopError, ProblemError

from ...agent.ledger import Entry, Ledger, Outcome, ending_for
from ...agent.run.loop import check_can_run, run_loop
from ...agent.settings import HostSettings, RunSettings
from ...optimizer.packaging.kernel_export import kernel_file_name
from ...optimizer.packaging.package import package_name
from ...problems.source.catalog import read_candidate
from ...problems.spec import Problem
from ...sandbox.options import Options
from ...service.gateway import Gateway
from ...service.library.connect import open_gateway
from ...service.records.attempts import AttemptFilter, AttemptSummary
from ...service.records.runs import Run
from .. import flags
from ..views.run import RunView, run_as_json
from .signals import stop_on_signal
from .workloads import WorkloadFlags, optimize_workload

_LIVE = ("running", "stopping")


def search(
    problem: str,
    given: dict[str, Any],
    judging: dict[str, Any],
    host: HostSettings,
    whole: WorkloadFlags,
    *,
    out: Path | None,
    resume: bool,
    run: str | None,
    server: str | None,
    as_json: bool,
) -> int:
    """`given` holds the fields of `RunSettings` that the user set. Returns the exit code."""
    try:
        options = flags.make_options(**judging)
        if "start_from" in given:
            given = given | {"start_from": _read(given["start_from"])}
        with open_gateway(server, warm=True, device=options.device) as gateway:
            found = gateway.find_problem(problem)
            folder = _usable(out or Path("kernelloop-out", package_name(found.name)))
            if found.format == "workload":
                if run:
                    raise ProblemError("A workload has a run for each target. Use --resume in place of --run.")
                settings = _settings(given | {"options": options})
                return optimize_workload(
                    gateway, problem, settings, host, whole, folder, resume=resume, server=server, as_json=as_json
                )
            if whole.only or whole.allow_read or whole.memory_gib is not None:
                raise ProblemError("--only, --allow-read and --memory-gib are for a workload.", "bad_option")
            run = run or (_latest_run(gateway, found) if resume else None)
            ledger = _resumed(gateway, run, found, given, options, host) if run else None
            outcome = _carry_out(
                gateway, ledger or _started(gateway, found, given, options, host), host, folder, as_json
            )
    except KernelloopError as error:
        if as_json:
            print(json.dumps(run_as_json(None, Outcome(ending=ending_for(error.owner), message=str(error)), [], None)))
        raise
    return outcome.exit_code


def _carry_out(gateway: Gateway, ledger: Ledger, host: HostSettings, folder: Path, as_json: bool) -> Outcome:
    with RunView(ledger, gateway.url, to_stderr=as_json) as view, stop_on_signal() as stop:
        outcome = run_loop(ledger, stop=stop, host=host, observer=view)
    entries = ledger.entries()
    winner = next((entry for entry in entries if outcome.best and entry.attempt == outcome.best), None)
    path = None
    if winner:
        path, kept = _write_winner(gateway, winner, folder)
        if kept:
            note = f"{path} still holds a faster kernel: attempt {kept.id}, at {kept.ratio:.2f}x."
            outcome = outcome.model_copy(update={"message": f"{outcome.message} {note}"})
    view.show_outcome(outcome, entries, winner, path)
    if as_json:
        print(json.dumps(run_as_json(ledger.run_id, outcome, entries, path)))
    return outcome


def _started(gateway: Gateway, problem: Problem, given: dict[str, Any], options: Options, host: HostSettings) -> Ledger:
    settings = _settings(given | {"options": options})
    check_can_run(settings, host)
    return gateway.start_run(problem, host.noted_in(settings))


def _resumed(
    gateway: Gateway, run_id: str, problem: Problem, given: dict[str, Any], options: Options, host: HostSettings
) -> Ledger:
    """Reopens a run, which keeps the settings that are not given again.

    How it judges cannot change, or its times could not be ranked together.
    """
    run = gateway.runs.get(run_id)
    if run.problem_id != gateway.problem_id(problem) and gateway.problem(run.problem_id).digest != problem.digest:
        raise ProblemError(f"Run {run.id} is about another problem: {run.problem}.")
    asked = options.model_dump(
        exclude_defaults=True, exclude={"baselines", "timeout", "device", "counters", "accept_warnings"}
    )
    if changed := [name for name in asked if getattr(options, name) != getattr(run.settings.options, name)]:
        raise ProblemError(f"Run {run.id} was judged with another {changed[0]}. Start a new run to change that.")
    kept = dict(run.settings) | ({"model": None} if host.command else {})
    free: dict[str, Any] = {"timeout": options.timeout} if "timeout" in options.model_fields_set else {}
    free |= {"baselines": options.baselines} if "compile" not in options.baselines else {}
    free |= {"counters": True} if options.counters else {}
    free["accept_warnings"] = tuple(dict.fromkeys([*run.settings.options.accept_warnings, *options.accept_warnings]))
    kept["options"] = run.settings.options.model_copy(update=free)
    settings = _settings(kept | given)
    if run.tokens and settings.model is None and host.command is None:
        raise ProblemError(f"Run {run.id} asked a command, and commands are not stored. Give --command again.")
    check_can_run(settings, host)
    _wait_until_silent(gateway, run)
    return gateway.resume_run(run.id, host.noted_in(settings))


def _wait_until_silent(gateway: Gateway, run: Run) -> None:
    """Only time tells a loop that was killed from one that goes on in another terminal."""
    if run.hosted or run.state not in _LIVE:
        return
    from ...service.store.runs import SILENT_SECONDS

    print(f"Waiting up to {SILENT_SECONDS:.0f} s, to be sure that run {run.id} is no longer going.", file=sys.stderr)
    deadline = time.monotonic() + 1.1 * SILENT_SECONDS
    while True:
        is_late = time.monotonic() > deadline
        if gateway.runs.get(run.id).state not in _LIVE:
            return
        if is_late:
            raise ProblemError(f"Run {run.id} is still going in another process. Stop it first.", "run_is_live")
        time.sleep(0.5)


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
    """Raises now, and not after the search, if the folder cannot be written. It is made only when there is a winner."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ProblemError(f"The winner could not be written to {folder}: {nearest} is not a writable folder.")
    return folder


def _write_winner(gateway: Gateway, winner: Entry, folder: Path) -> tuple[Path, AttemptSummary | None]:
    """Also returns the attempt that the file holds, if that one is faster and was left there."""
    assert winner.proposal.source is not None and winner.verdict is not None and winner.attempt is not None
    path = folder / kernel_file_name(winner.proposal.source, winner.verdict)
    try:
        source = winner.proposal.source.encode()
        places = (path, *(path.with_stem(f"{path.stem}_{number}") for number in range(2, 1000)))
        path = next(x for x in places if not os.path.lexists(x) or _is_ours(gateway, x, source))
        if path.is_file() and (kept := _faster_than(gateway, winner.attempt, path.read_bytes())):
            return path, kept
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kernelloop-", dir=folder) as scratch:
            (draft := Path(scratch, path.name)).write_bytes(source)
            draft.replace(path)
    except OSError as error:
        raise ProblemError(f"Cannot write {path}: {error.strerror}. Run: kernelloop export {winner.attempt}") from None
    return path, None


def _is_ours(gateway: Gateway, path: Path, new: bytes) -> bool:
    """Whether it holds a winner as a run wrote it. Anything else is the user's, and the winner goes beside it."""
    if path.is_symlink() or not path.is_file():
        return False
    same = gateway.attempts(AttemptFilter(digest=hashlib.sha256(content := path.read_bytes()).hexdigest())).items
    runs = (gateway.runs.get(each.run) for each in same if each.run)
    return content == new or any(run.outcome and run.outcome.best in [x.id for x in same] for run in runs)


def _faster_than(gateway: Gateway, attempt_id: str, source: bytes) -> AttemptSummary | None:
    """The latest result of this source, if it may be ranked with the attempt, and beats it."""
    new, same_source = gateway.get(attempt_id), AttemptFilter(digest=hashlib.sha256(source).hexdigest())
    judged = (old for old in gateway.attempts(same_source).items if old.status not in (None, "infra_error"))
    old = next((old for old in judged if old.ranking_key == new.ranking_key and (old.ratio or old.code)), None)
    if old is None or old.digest == new.digest or ((verdict := gateway.get(old.id).verdict) and verdict.risks):
        return None
    return old if old.ranked_ratio(new.options.rank) > new.ranked_ratio(new.options.rank) else None
