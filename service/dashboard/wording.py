"""Verdicts, numbers and times in the words of a page."""

from datetime import UTC, datetime

from ...optimizer.records import Study
from ...sandbox.verdict import CANDIDATE_FAILURES, Status
from ..records.attempts import Attempt, AttemptSummary
from ..records.runs import Run

_STAGES = {"build": "building", "wait": "waiting for the device", "check": "checking", "time": "timing"}
_OPENINGS: dict[Status, str] = {
    "correct": "Correct. It was not timed.",
    "incorrect": "Its result differs from the reference's.",
    "compile_error": "It does not compile.",
    "runtime_error": "It failed while running.",
    "timeout": "It ran out of time.",
    "invalid": "It is not a valid candidate for this problem.",
    "problem_error": "The problem is at fault, so the candidate was not judged.",
    "infra_error": "kernelloop could not judge it. That says nothing of the candidate.",
    "built": "It was not run, so it may still be wrong.",
}
_EVIDENCE = {
    "reported": "not verified: it cannot be replayed",
    "reproducible": "not verified: measured once",
    "slower_again": "not verified: slower when measured again",
    "failed_again": "withdrawn: it failed when measured again",
}
_BY_CODE = {
    "rng_order": "Its arithmetic is right, but it draws its random numbers in another order.",
    "cancelled": "It was cancelled before it had a verdict.",
}


def headline(attempt: Attempt) -> str:
    verdict = attempt.verdict
    if verdict is None:
        return "Waiting in the queue." if attempt.state == "queued" else f"{state_text(attempt).capitalize()}…"
    if attempt.doubt == "failed_again":
        return "It passed once, but failed when it was measured again. Do not use it."
    if not verdict.speedup:
        return _BY_CODE.get(verdict.code or "") or _OPENINGS[verdict.status]
    eager = verdict.speedup["eager"]
    if attempt.weak_problem:
        return f"It passes, at {figure(eager.ratio)} times eager's speed, but so could a wrong kernel."
    if eager.is_gain:
        return f"Correct, and {figure(eager.ratio)} times as fast as eager."
    if 0 < eager.high < 1:
        return f"Correct, but it takes {figure(1 / eager.ratio)} times as long as eager."
    return "Correct, and neither faster nor slower than eager beyond the noise."


def state_text(attempt: AttemptSummary) -> str:
    if attempt.doubt == "failed_again":
        return "failed a recheck"
    if attempt.status:
        return "cancelled" if attempt.code == "cancelled" else attempt.status.replace("_", " ")
    return _STAGES.get(attempt.stage or "", attempt.state)


def tone(attempt: AttemptSummary) -> str:
    """`good`, `warn`, `bad`, `neutral` where the candidate is not at fault, or `busy`."""
    if attempt.status is None:
        return "busy"
    if attempt.is_usable:
        return "warn" if attempt.weak_problem else "good"
    return "bad" if attempt.doubt or attempt.status in CANDIDATE_FAILURES else "neutral"


def run_tone(run: Run) -> str:
    if run.result == "winner":
        return "warn" if run.winner and run.winner.weak_problem else "good"
    if run.result in ("failed", "interrupted", "winner withdrawn"):
        return "bad"
    return "neutral" if run.outcome else "busy"


def study_tone(study: Study) -> str:
    tones = {"faster": "good", "failed": "bad", "interrupted": "warn", "unmeasured": "warn"}
    return tones.get(study.result, "neutral" if study.state == "done" else "busy")


def evidence(attempt: AttemptSummary) -> str:
    if attempt.is_verified:
        return "verified: it held when measured again"
    return _EVIDENCE[attempt.doubt or attempt.evidence or "reported"]


def figure(value: float) -> str:
    """About three significant digits."""
    if value < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def duration(microseconds: float) -> str:
    size, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")
    return f"{microseconds / size:,.3g} {unit}".replace("1e+03", "1,000")


def age(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    for size, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"
