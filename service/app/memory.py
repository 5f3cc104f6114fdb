"""What a submitter's earlier work has to offer a problem. Two problems are alike if they call the same rare things.

It is sent to a model's provider, so it holds nothing of any other submitter's.
"""

import collections
import itertools
import math
import re
import textwrap
from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, func, select

from ...agent.ledger import Memory, Winner
from ...problems.formats.captured.format import structures_of
from ...sandbox.verdict import CANDIDATE_FAILURES
from ..records.attempts import AttemptFilter, AttemptSummary
from ..records.problems import ProblemSummary
from ..store import attempts, audits, problems, runs
from ..store.db import schema

MOST_WINNERS, MOST_FAILURES = 3, 6
_MOST_PROBLEMS, _MOST_LEADERS = 200, 10
_MOST_SAME_LEADERS = 100
_LEAST_LIKENESS = 0.25
_CALLED = re.compile(r"(?<!def )(?<!class )\b[A-Za-z]\w{1,40}(?=\()|(?<= )@(?= )")
_IN_EVERY_PROBLEM = {"super", "randn", "rand", "range", "len", "parameter", "registerbuffer", "model", "ones", "zeros"}


def recall(connection: Connection, problem: ProblemSummary, device_kind: str, submitter: str) -> Memory:
    row, gains = schema.attempts.c, _gains_of(submitter)
    others = _latest_problems(connection, gains)
    words = {key: _words(connection, other) for key, other in others.items()}
    own = _words(connection, problem)
    counts = collections.Counter(word for each in (own, *words.values()) for word in each)

    def weight(some: set[str]) -> float:
        return sum(math.log(1 + (len(words) + 1) / counts[word]) for word in some)

    likeness = {key: weight(own & each) / (math.sqrt(weight(own) * weight(each)) or 1) for key, each in words.items()}
    alike = [key for key in sorted(likeness, key=lambda key: -likeness[key]) if likeness[key] >= _LEAST_LIKENESS]
    found = (_best_winner(connection, gains & (row.problem_id == key), device_kind) for key in alike)
    winners = list(itertools.islice(filter(None, found), MOST_WINNERS))
    return Memory(winners=winners, failures=_failures(connection, [problem.id, *alike[:MOST_WINNERS]], submitter))


def recall_by_structure(
    connection: Connection, structures: Collection[str], device_kind: str, submitter: str
) -> list[Winner]:
    """The best written kernels for modules with one of these structures. Generated ones suit only their own module."""
    gains = _gains_of(submitter)
    same = [
        key
        for key, each in _latest_problems(connection, gains).items()
        if each.format == "captured" and not {*structures}.isdisjoint(structures_of(problems.load(connection, each)))
    ]
    best = attempts.best_among(connection, gains & schema.attempts.c.problem_id.in_(same), _MOST_SAME_LEADERS, "call")
    found = (_winner(connection, each, device_kind) for each in best if _was_written(connection, each.id))
    return list(itertools.islice(filter(None, found), MOST_WINNERS))


def _gains_of(submitter: str) -> ColumnElement[bool]:
    row = schema.attempts.c
    return (row.submitter == submitter) & row.board.is_not(None) & (row.low > 1) & ~row.weak_problem


def _latest_problems(connection: Connection, which: ColumnElement[bool]) -> dict[str, ProblemSummary]:
    """The problems of these attempts, by id."""
    row = schema.attempts.c
    latest = select(row.problem_id).where(which).group_by(row.problem_id).order_by(func.max(row.id).desc())
    return {key: problems.find(connection, key) for key in connection.scalars(latest.limit(_MOST_PROBLEMS)).all()}


def _was_written(connection: Connection, attempt_id: str) -> bool:
    """Whether a person or a language model wrote it."""
    proposal = runs.proposal_of(connection, attempt_id)
    return proposal is None or proposal.origin in ("user", "model")


def _words(connection: Connection, problem: ProblemSummary) -> set[str]:
    """A captured problem's own file only loads the module, so what its audit saw it call counts instead."""
    called = [
        text for audit in audits.of_problem(connection, problem.digest) if audit.report for text in audit.report.called
    ]
    own = "" if problem.format == "captured" and called else problems.load(connection, problem).source
    names = _CALLED.findall("\n".join([own[:50_000], *called]))
    return {"matmul" if name == "@" else name.lower().replace("_", "") for name in names} - _IN_EVERY_PROBLEM


def _best_winner(connection: Connection, which: ColumnElement[bool], device_kind: str) -> Winner | None:
    """By the newest checker that has ranked any."""
    best = attempts.best_among(connection, which, _MOST_LEADERS, "call")
    newest_first = sorted(best, key=lambda each: -(each.checker_version or 0))
    return next(filter(None, (_winner(connection, each, device_kind) for each in newest_first)), None)


def _winner(connection: Connection, leader: AttemptSummary, device_kind: str) -> Winner | None:
    found = attempts.get(connection, leader.id, source=True)
    environment = found.verdict and found.verdict.environment
    if not environment or not environment.device.startswith(device_kind) or (found.verdict and found.verdict.risks):
        return None
    facts = {"problem": found.problem, "attempt": found.id, "hardware": environment.hardware}
    return Winner(ratio=found.ratio or 1, source=found.source or "", **facts)


def _failures(connection: Connection, problem_ids: list[str], submitter: str) -> list[str]:
    """The commonest kinds, each with its latest message."""
    kinds: dict[tuple[str, str | None], list[str]] = {}
    for problem_id in dict.fromkeys(problem_ids):
        for each in attempts.page(connection, AttemptFilter(problem=problem_id, submitter=submitter), None, 100).items:
            if each.status in CANDIDATE_FAILURES and not each.verifies:  # Anyone may verify another's kernel.
                kinds.setdefault((each.status, each.code), []).append(each.id)
    lines = []
    for (status, code), ids in sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:MOST_FAILURES]:
        if verdict := attempts.get(connection, max(ids)).verdict:
            cause = verdict.diagnostics[0].message if verdict.diagnostics else verdict.feedback
            lines.append(f"{code or status}, {len(ids)} times: {textwrap.shorten(cause[:1200], 300)}")
    return lines
