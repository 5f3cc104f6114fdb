"""What `check --trace` and `--score-times` make of a verdict on a definition's workloads."""

import json
import re
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, PositiveFloat, TypeAdapter, ValidationError

from kernelloop.errors import InvalidCandidate, ProblemError

from ...problems.bundles import files_in, is_bundle
from ...problems.formats.traces.writing import speed_of_light_score, trace_line, workloads_of
from ...problems.source.candidates import settled_candidate
from ...problems.spec import Problem
from ...problems.text import decode_source
from ...sandbox.times import CaseResult
from ...sandbox.verdict import Verdict

_STATUSES = {"compile_error": "COMPILE_ERROR", "timeout": "TIMEOUT", "incorrect": "INCORRECT_NUMERICAL"}
_FORM_FAULTS = {"wrong shape": "INCORRECT_SHAPE", "wrong dtype": "INCORRECT_DTYPE"}


class ScoreTimes(BaseModel):
    baseline_ms: PositiveFloat
    sol_ms: PositiveFloat


def read_score_times(path: Path, problem: Problem) -> list[ScoreTimes]:
    """For each workload in turn."""
    try:
        by_uuid = TypeAdapter(dict[str, ScoreTimes]).validate_json(decode_source(path.read_bytes()))
        return [by_uuid[workload["uuid"]] for workload in workloads_of(problem)]
    except (OSError, ValidationError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise ProblemError(f"{path} must hold baseline_ms and sol_ms under each workload's uuid: {cause}") from None


def score_of(verdict: Verdict, times: list[ScoreTimes]) -> float | None:
    """The mean over the workloads. None where the verdict says nothing of the candidate's speed."""
    if not verdict.speedup:
        return 0.0 if verdict.owner == "candidate" else None
    pairs = zip(verdict.cases, times, strict=True)
    return fmean(speed_of_light_score(_milliseconds(case)[0], x.baseline_ms, x.sol_ms) for case, x in pairs)


def append_traces(path: Path, problem: Problem, source: str, default_name: str, verdict: Verdict) -> None:
    """One for each workload that the verdict speaks of. Judging stops at the first that fails."""
    workloads = workloads_of(problem)
    if verdict.speedup:
        lines = [(workload, _passed(case)) for workload, case in zip(workloads, verdict.cases, strict=True)]
    elif verdict.owner == "candidate":
        named = re.match(r"For workload=(\d+)", verdict.feedback)
        lines = [(workload, _failed(verdict)) for workload in ([workloads[int(named[1])]] if named else workloads)]
    else:
        return
    found = verdict.environment
    environment = {"hardware": found.hardware if found else "unknown", "libs": found.software if found else {}}
    name = _solution_name(source) or default_name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(
                trace_line(problem, workload, name, x | {"environment": environment}) for workload, x in lines
            )
    except OSError as error:
        raise ProblemError(f"Cannot write {path}: {error.strerror}.") from None


def _milliseconds(case: CaseResult) -> tuple[float, float]:
    """The candidate's and the reference's. As in their harnesses, on the GPU alone where both have such a time."""
    times = case.device_times if {"candidate", "eager"} <= case.device_times.keys() else case.times
    return times["candidate"].median_us / 1e3, times["eager"].median_us / 1e3


def _passed(case: CaseResult) -> dict[str, Any]:
    ours, theirs = _milliseconds(case)
    performance = {"latency_ms": ours, "reference_latency_ms": theirs, "speedup_factor": theirs / ours}
    log = "Judged by kernelloop, which does not record the size of an error within the tolerance."
    return {"status": "PASSED", "log": log, "correctness": {}, "performance": performance}


def _failed(verdict: Verdict) -> dict[str, Any]:
    forms = (
        status
        for words, status in _FORM_FAULTS.items()
        if verdict.status == "incorrect" and words in verdict.feedback.lower()
    )
    status = next(forms, _STATUSES.get(verdict.status, "RUNTIME_ERROR"))
    return {"status": status, "log": verdict.feedback, "correctness": {} if status == "INCORRECT_NUMERICAL" else None}


def _solution_name(source: str) -> str | None:
    with suppress(InvalidCandidate, KeyError, ValueError):
        source = settled_candidate(source)
        return json.loads(files_in(source)["solution.json"])["name"] if is_bundle(source) else None
    return None
