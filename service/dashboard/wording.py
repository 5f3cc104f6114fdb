"""Verdicts, numbers and times in the words of a page."""

from datetime import UTC, datetime

from ...sandbox.verdict import Status
from ..records.attempts import Attempt, AttemptSummary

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
    "built": "It compiles, but it was not run, so it may still be wrong.",
}
_BY_CODE = {
    "rng_order": "Its arithmetic is right, but it draws its random numbers in another order.",
    "cancelled": "It was cancelled before it had a verdict.",
}


def headline(attempt: Attempt) -> str:
    verdict = attempt.verdict
    if verdict is None:
        return "Waiting in the queue." if attempt.state == "queued" else f"{state_text(attempt).capitalize()}…"
    if not verdict.speedup:
        return _BY_CODE.get(verdict.code or "") or _OPENINGS[verdict.status]
    eager = verdict.speedup["eager"]
    if eager.is_gain:
        return f"Correct, and {figure(eager.ratio)} times as fast as eager."
    if 0 < eager.high < 1:
        return f"Correct, but it takes {figure(1 / eager.ratio)} times as long as eager."
    return "Correct, and neither faster nor slower than eager beyond the noise."


def state_text(attempt: AttemptSummary) -> str:
    if attempt.status:
        return "cancelled" if attempt.code == "cancelled" else attempt.status.replace("_", " ")
    return _STAGES.get(attempt.stage or "", attempt.state)


def tone(attempt: AttemptSummary) -> str:
    """`good`, `bad`, `neutral` where the candidate is not at fault, or `busy`."""
    if attempt.status is None:
        return "busy"
    return {"correct": "good", "built": "neutral", "infra_error": "neutral", "problem_error": "neutral"}.get(
        attempt.status, "bad"
    )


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
