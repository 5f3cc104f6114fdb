"""How well an attempt's result is backed. The level follows from what was measured, and nobody can claim it."""

from collections.abc import Sequence

from ...sandbox.verdict import Verdict
from .attempts import Evidence

_SLACK = 0.9
"""A speed-up holds unless its new interval lies wholly below this share of the old one, or a gain is lost in noise."""


def evidence_level(verdict: Verdict, held: Sequence[bool] = ()) -> Evidence:
    """`held` are the verifications, oldest first. Only those since the last failed one count."""
    streak = next((count for count, each in enumerate(reversed(held)) if not each), len(held))
    if streak:
        return "replicated" if streak >= 2 else "verified"
    can_be_replayed = verdict.seed is not None and verdict.environment is not None
    return "reproducible" if can_be_replayed and verdict.status != "infra_error" else "reported"


def compare(old: Verdict, new: Verdict) -> tuple[bool | None, str]:
    """Whether a second measurement bears out the first, and why. None if it cannot say."""
    if new.status in ("infra_error", "problem_error") and new.status != old.status:
        return None, f"It could not be measured again: {new.status}."
    if new.status != old.status:
        return False, f"It was {old.status}, and is now {new.status}."
    if not old.speedup or not new.speedup or not old.environment or not new.environment:
        return True, f"It is {new.status} again."
    if old.environment.hardware != new.environment.hardware:
        return None, f"It is correct again, but its time on {new.environment.hardware} cannot be compared."
    before, now = old.speedup["eager"], new.speedup["eager"]
    figures = f"{now.ratio:.2f}x ({now.low:.2f} to {now.high:.2f}), against {before.ratio:.2f}x before"
    gain_is_gone = before.ratio * _SLACK > 1 >= now.low and now.ratio < before.low
    if gain_is_gone or now.high < before.low * _SLACK:
        return False, f"It is correct again, but slower: {figures}."
    return True, f"It is correct again, at {figures}."
