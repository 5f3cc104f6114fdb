"""Finds the attempt that an export is about, and its best evidence."""

from contextlib import suppress

from kernelloop.errors import NotFound, ProblemError, Refused

from ...optimizer.packaging.guards import unguarded_risks
from ...optimizer.packaging.kernel_export import ExportOptions, JudgedKernel
from ...optimizer.packaging.package import kernel_package
from ...problems.spec import Problem
from ...sandbox.options import Rank
from ...sandbox.verdict import Verdict
from ..gateway import Gateway
from ..records.attempts import Attempt, AttemptFilter, Details

_LEADERS = 20
"""So many are looked at for one without a fault that no guard can see."""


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
    leaders = gateway.leaderboard(problem, limit=_LEADERS, rank=rank)
    if not leaders:
        raise NotFound(f"No attempt at {problem.name} has been correct and timed yet.")
    correct = gateway.attempts(AttemptFilter(problem=gateway.problem_id(problem), status="correct")).items
    kinds = [(attempt.hardware, attempt.variant) for attempt in correct if attempt.ratio]
    alike = [leader for leader in leaders if [(leader.hardware, leader.variant)] == kinds[:1]] or leaders[:1]
    fetched = (gateway.get(leader.id, source=True) for leader in alike)
    sound = next((each for each in fetched if each.verdict and not unguarded_risks(each.verdict)), None)
    return sound or gateway.get(alike[0].id, source=True)


def files_of(
    gateway: Gateway, attempt: Attempt, folder_name: str = "kernel", options: ExportOptions | None = None
) -> dict[str, bytes]:
    """The export of an attempt that was fetched with its source."""
    return kernel_package(judged_kernel(gateway, attempt), folder_name, options)


def judged_kernel(gateway: Gateway, attempt: Attempt) -> JudgedKernel:
    """A confirmation of the attempt supplies the figures. An older checker's verdict is made again."""
    if attempt.doubt == "failed_again":
        raise Refused(f"Attempt {attempt.id} failed when it was measured again, so it is not exported.", "refuted", 409)
    confirmations = (x for x in _judged_again(gateway, attempt) if x.run and x.options.build == "stock")
    chosen = next(confirmations, attempt)
    if chosen.by_older_checker and chosen.status == "correct":
        chosen = _by_todays_checker(gateway, chosen)
    if chosen.verdict is None or chosen.source is None:
        raise ProblemError(f"Attempt {chosen.id} has no verdict yet.", "not_done")
    return JudgedKernel(
        gateway.problem(chosen.problem_id),
        chosen.source,
        chosen.verdict.model_copy(update={"options": chosen.verdict.options or chosen.options}),
        attempt=chosen.id,
        confirmed=chosen.run is not None and chosen.parent is not None and chosen.options.build == "stock",
        other_precisions=_in_other_precisions(gateway, chosen),
    )


def _judged_again(gateway: Gateway, attempt: Attempt) -> list[Attempt]:
    """Newest first."""
    children = gateway.attempts(AttemptFilter(parent=attempt.id, digest=attempt.digest)).items
    done = (x for x in children if x.variant == attempt.variant and x.status not in (None, "infra_error"))
    return [gateway.get(child.id, source=True) for child in done]


def _by_todays_checker(gateway: Gateway, old: Attempt) -> Attempt:
    """An older one recorded no coverage, so no guard can be made from its verdict."""
    assert old.verdict and old.source is not None
    device = old.verdict.environment.device.partition(":")[0] if old.verdict.environment else "auto"
    changes = {"device": device, "seed": None, "baselines": ("eager",), "build": "fast", "refuse_warnings": ()}
    options = (old.verdict.options or old.options).model_copy(update=changes)
    if known := [x for x in _judged_again(gateway, old) if x.status == "correct" and not x.by_older_checker]:
        return known[0]
    try:
        return gateway.get(gateway.judge(old.problem_id, old.source, options, Details(parent=old.id)).id, source=True)
    except Refused as error:
        message = f"Attempt {old.id} was judged by an older checker, and must be judged again to be exported. {error}"
        raise Refused(message, error.code, error.status, error.retry_after) from None


def _in_other_precisions(gateway: Gateway, chosen: Attempt) -> list[Verdict]:
    """The latest verdict on the same source in each, where that is correct and has no fault that guards miss."""
    same = gateway.attempts(AttemptFilter(problem=chosen.problem_id, digest=chosen.digest), limit=200).items
    others = {x.variant: x for x in reversed(same) if x.hardware == chosen.hardware and x.variant != chosen.variant}
    found = []
    for other in (gateway.get(each.id) for each in others.values() if each.is_usable):
        settings = other.options.problem_settings().model_copy(update={"precision": chosen.options.precision})
        verdict = other.verdict and other.verdict.model_copy(update={"options": other.options})
        if (
            verdict
            and verdict.verified
            and settings == chosen.options.problem_settings()
            and not unguarded_risks(verdict)
        ):
            found.append(verdict)
    return found
