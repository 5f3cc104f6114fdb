"""Rows on how long a verdict keeps a GPU from all other attempts."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from corpus import Sample
from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Verdict
from kernelloop.service.gateway import Gateway
from kernelloop.service.records.attempts import Details
from rows import Row

_LARGE = Path(__file__).with_name("workload") / "large.py"


def held_by_corpus(gateway: Gateway, samples: Sequence[Sample]) -> Row:
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(lambda x: _judge(gateway, x.problem, x.source), [x for x in samples if x.problem]))
    held = sorted(verdict.seconds_alone or 0 for verdict in verdicts if verdict.status == "correct")
    statuses = dict(Counter(verdict.status for verdict in verdicts))
    detail = f"of those that are correct, from {held[0]:.2f} to {held[-1]:.2f} s; {statuses}"
    return Row("GPU held alone for a verdict, median", f"{median(held):.2f} s", "1 s", detail)


def held_by_large_weights(gateway: Gateway) -> Row:
    source = _LARGE.read_text().replace("class Model", "class ModelNew")
    cold, warm = (_judge(gateway, _LARGE, source) for _ in range(2))
    detail = f"{warm.status}, in {sum(warm.seconds.values()):.0f} s; cold, {cold.seconds_alone:.1f} s"
    return Row("The same for 1.6 billion weights, warm", f"{warm.seconds_alone:.1f} s", "10 s", detail)


def _judge(gateway: Gateway, problem: Path | None, source: str) -> Verdict:
    verdict = gateway.judge(resolve_problem(str(problem)), source, Options(device="cuda"), Details(fresh=True)).verdict
    assert verdict
    return verdict
