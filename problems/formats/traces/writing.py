"""A verdict as the traces that SOL-ExecBench and flashinfer-bench write, and as the speed-of-light score."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from kernelloop.errors import ProblemError

from ...spec import Problem
from .format import CASES, WORKLOADS


def workloads_of(problem: Problem) -> list[dict[str, Any]]:
    if problem.format != "trace":
        raise ProblemError(f"{problem.name} is no definition of SOL-ExecBench or flashinfer-bench.", "bad_option")
    return [json.loads(line) for line in problem.files[WORKLOADS].decode().split("\n") if line]


def trace_line(problem: Problem, workload: Mapping[str, Any], solution: str, evaluation: Mapping[str, Any]) -> str:
    trace = {"definition": json.loads(problem.files[CASES])["name"], "workload": workload, "solution": solution}
    return json.dumps(trace | {"evaluation": {**evaluation, "timestamp": datetime.now(UTC).isoformat()}}) + "\n"


def speed_of_light_score(time: float, baseline: float, bound: float) -> float:
    """One half at the baseline's time, and 1 at the bound."""
    if baseline <= bound:
        return float(time <= bound)
    return 1 / (1 + max(time - bound, 0) / (baseline - bound))
