"""Finds the attempt that an export is about, and its best evidence."""

from contextlib import suppress
from typing import get_args

from kernelloop.errors import NotFound, ProblemError, Refused

from ...agent.export.folder import export_files
from ...problems.spec import Problem
from ...sandbox.options import Rank, Risk
from ...sandbox.verdict import Verdict
from ..gateway import Gateway
from ..records.attempts import Attempt, AttemptFilter


def find_attempt(gateway: Gateway, target: str, rank: Rank = "call") -> Attempt:
    """`target` is an attempt's id, a run's id for its winner, or a problem for its best attempt."""
    with suppress(Refused):
        return gateway.get(target, source=True)
    try:
        run = gateway.runs.get(target)
    except Refused:
        try:
            problem = gateway.find_problem(target)
        except ProblemError as error:
            if error.code != "unknown_problem":
                raise
            raise NotFound(f"There is no attempt, run or problem {target[:200]!r}.") from None
        return best_attempt(gateway, problem, rank)
    if run.best is None:
        raise NotFound(f"Run {run.id} has no winner.")
    return gateway.get(run.best.id, source=True)


def best_attempt(gateway: Gateway, problem: Problem, rank: Rank = "call") -> Attempt:
    """Times from other hardware or settings are not ranked with these, so those of the newest correct attempt count."""
    leaders = gateway.leaderboard(problem, limit=1, rank=rank)
    if not leaders:
        raise NotFound(f"No attempt at {problem.name} has been correct and timed yet.")
    correct = gateway.attempts(AttemptFilter(problem=gateway.problem_id(problem), status="correct")).items
    kinds = [(attempt.hardware, attempt.variant) for attempt in correct if attempt.ratio]
    best = next((leader for leader in leaders if [(leader.hardware, leader.variant)] == kinds[:1]), leaders[0])
    return gateway.get(best.id, source=True)


def files_of(gateway: Gateway, attempt: Attempt, package: str = "kernel") -> dict[str, bytes]:
    """The export of an attempt that was fetched with its source. A confirmation of it supplies the figures."""
    if attempt.doubt == "failed_again":
        raise Refused(f"Attempt {attempt.id} failed when it was measured again, so it is not exported.", "refuted", 409)
    children = gateway.attempts(AttemptFilter(parent=attempt.id, digest=attempt.digest)).items
    again = [gateway.get(child.id, source=True) for child in children if child.status not in (None, "infra_error")]
    confirmation = next((child for child in again if child.run and child.options.build == "stock"), None)
    chosen = confirmation or attempt
    if chosen.verdict is None or chosen.source is None:
        raise ProblemError(f"Attempt {chosen.id} has no verdict yet.", "not_done")
    return export_files(
        gateway.problem(chosen.problem_id),
        chosen.source,
        chosen.verdict.model_copy(update={"options": chosen.verdict.options or chosen.options}),
        attempt=chosen.id,
        confirmed=chosen.run is not None and chosen.parent is not None and chosen.options.build == "stock",
        package=package,
        other_precisions=_in_other_precisions(gateway, chosen),
    )


def _in_other_precisions(gateway: Gateway, chosen: Attempt) -> list[Verdict]:
    """The latest verdict on the same source in each, where that is correct and warns of nothing more."""
    same = gateway.attempts(AttemptFilter(problem=chosen.problem_id, digest=chosen.digest), limit=200).items
    others = {
        each.variant: each
        for each in reversed(same)
        if each.hardware == chosen.hardware and each.variant != chosen.variant
    }
    known, found = {warning.code for warning in chosen.verdict.notices} if chosen.verdict else set(), []
    for other in (gateway.get(each.id) for each in others.values() if each.is_usable):
        settings = other.options.problem_settings().model_copy(update={"precision": chosen.options.precision})
        risks = {x.code for x in other.verdict.notices} & {*get_args(Risk), "older_checker"} if other.verdict else set()
        if other.verdict and settings == chosen.options.problem_settings() and risks <= known:
            found.append(other.verdict)
    return found
