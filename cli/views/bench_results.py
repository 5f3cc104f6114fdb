"""Verdicts as KernelBench's scripts read them, and its scores."""

import itertools
import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelloop.record import Record

from ...problems.source.run_folder import Sample
from ...sandbox.times import Timing
from ...sandbox.verdict import Verdict

RESULTS_FILE = "eval_results.json"
THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
_MARK = "kernelloop"


class Result(Record):
    key: str
    """A digest of the problem, the source, the options and the hardware."""
    attempt: str | None = None
    verdict: Verdict


class Scores(Record):
    samples: int
    statuses: dict[str, int]
    problems: int
    """In the level. As in KernelBench, one with no sample counts as a failure."""
    attempted: int
    fast_p: dict[str, float]
    """The share of the level's problems whose sample 0 is correct and more than p times as fast as eager."""
    fast_p_of_attempted: dict[str, float]
    pass_at_k: dict[str, float]


class Journal:
    """Each verdict is appended as it arrives, so that a run that was stopped goes on where it was."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "kernelloop_verdicts.jsonl"
        self._path.touch()

    def settled(self) -> dict[str, Result]:
        """The results that need no judging again.

        A fault of ours or of the problem may have been fixed since, so those are left out.
        """
        results = {}
        for line in self._path.read_bytes().splitlines():
            try:
                result = Result.model_validate_json(line)
            except ValueError:
                continue  # Cut short by a kill.
            if result.verdict.status not in ("infra_error", "problem_error"):
                results[result.key] = result
        return results

    def add(self, result: Result) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(f"\n{result.model_dump_json()}")


def write_eval_results(folder: Path, results: Mapping[Sample, Result]) -> Path:
    """A failure of ours is left out. A file that another evaluator wrote is kept under another name."""
    entries = defaultdict(list)
    for sample, result in sorted(results.items()):
        if result.verdict.status != "infra_error":
            entries[str(sample.problem)].append(_entry(sample, result))
    path = folder / RESULTS_FILE
    if path.is_file() and f'"{_MARK}":'.encode() not in (earlier := path.read_bytes()) and earlier.strip() != b"{}":
        names = (folder / f"eval_results.earlier{number or ''}.json" for number in itertools.count())
        path.rename(next(name for name in names if not name.exists()))
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    return draft.replace(path)


def score(results: Mapping[Sample, Result], problems: int) -> Scores:
    verdicts = {sample: result.verdict for sample, result in results.items()}
    ratios = [each.speedup["eager"].ratio for sample, each in verdicts.items() if sample.sample == 0 and each.speedup]
    passes = defaultdict(list)
    for sample, verdict in verdicts.items():
        passes[sample.problem] += [] if verdict.status == "infra_error" else [verdict.status == "correct"]
    judged = [outcomes for outcomes in passes.values() if outcomes]
    fewest = min(map(len, judged), default=0)
    faster = {f"{p:g}": sum(ratio > p for ratio in ratios) for p in THRESHOLDS}
    return Scores(
        samples=len(results),
        statuses=Counter(verdict.status for verdict in verdicts.values()),
        problems=problems,
        attempted=len(passes),
        fast_p={p: count / problems for p, count in faster.items()},
        fast_p_of_attempted={p: count / len(passes) for p, count in faster.items()},
        pass_at_k={
            str(k): statistics.fmean(1 - math.comb(each.count(False), k) / math.comb(len(each), k) for each in judged)
            for k in sorted({1, 5, 10, fewest})
            if 1 <= k <= fewest
        },
    )


def _entry(sample: Sample, result: Result) -> dict[str, Any]:
    verdict = result.verdict
    compiled = verdict.status not in ("compile_error", "invalid", "problem_error")
    place = verdict.environment.model_dump(include={"hardware", "device"}) if verdict.environment else {}
    ours = verdict.model_dump(mode="json", include={"status", "code", "speedup", "warnings", "custom_share"})
    metadata: dict[str, Any] = {**place, _MARK: {"attempt": result.attempt, **ours}}
    if verdict.status != "correct":
        kind = "correctness_issue" if verdict.status in ("incorrect", "built") else "runtime_error"
        metadata[kind if compiled else "compilation_error"] = verdict.feedback
    times = verdict.cases[0].times if verdict.time_us else {}
    entry = {"sample_id": sample.sample, "compiled": compiled, "correctness": verdict.status == "correct"}
    for name, side in (("runtime", "candidate"), ("ref_runtime", "eager")):
        stats = _milliseconds(times[side]) | place if side in times else {}
        entry |= {name: stats.get("mean", -1.0), f"{name}_stats": stats}
    return entry | {"metadata": metadata}


def _milliseconds(timing: Timing) -> dict[str, Any]:
    samples = [each / 1000 for each in timing.samples_us]
    stats = {"mean": statistics.fmean(samples), "std": statistics.pstdev(samples)}
    return stats | {"min": min(samples), "max": max(samples), "num_trials": timing.calls}
