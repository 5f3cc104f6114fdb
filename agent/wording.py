"""Results in a few words, for prompts, tools and the terminal."""

import textwrap

from ..problems.findings import Draw
from ..sandbox.times import Speedup
from ..sandbox.verdict import Verdict
from .ledger import Entry

BASELINE_NAMES = {"compile": "torch.compile"}


def outcome_of(entry: Entry, width: int = 200) -> str:
    """A verdict in one line."""
    verdict = entry.verdict
    if verdict is None and (turn := entry.proposal.turn) and not entry.proposal.skipped and not entry.proposal.source:
        return "left notes" if turn.is_summary else f"called {', '.join(call.name[:40] for call in turn.calls[:8])}"
    if verdict is None:
        return entry.proposal.skipped or "not judged yet"
    if verdict.risks:
        risk = verdict.risks[0]
        return f"cannot win ({risk.code}): {textwrap.shorten(risk.message, width, placeholder='...')}"
    if verdict.speedup:
        on_device = f", on the device {ratio_text(verdict.device_speedup['eager'])}" if verdict.device_speedup else ""
        return f"correct, {ratio_text(verdict.speedup['eager'])}{on_device}"
    cause = verdict.diagnostics[0].message if verdict.diagnostics else verdict.feedback
    return f"{verdict.status}: {textwrap.shorten(cause[: 4 * width], width, placeholder='...')}"


def feedback_of(verdict: Verdict) -> str:
    """A verdict's feedback, for whoever writes the next candidate."""
    whose = {"weak_problem": "No candidate can win until the problem is changed."}
    risks = [
        f"{whose.get(x.code, 'It cannot win until this is repaired.')} {x.code}: {x.message}" for x in verdict.risks
    ]
    return "\n".join([*risks, verdict.feedback])


def speedups_of(result: Entry | Verdict) -> str:
    verdict = result.verdict if isinstance(result, Entry) else result
    ratios = {"": verdict and verdict.speedup, " on the device": verdict and verdict.device_speedup}
    return ", ".join(
        f"{ratio_text(ratio)} over {BASELINE_NAMES.get(name, name)}{where}"
        for where, found in ratios.items()
        for name, ratio in (found or {}).items()
    )


def ratio_text(speedup: Speedup) -> str:
    return f"{speedup.ratio:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})"


def time_text(microseconds: float) -> str:
    return f"{microseconds / 1000:,.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} us"


def draw_text(draw: Draw) -> str:
    where = f", line {draw.line}" if draw.line else ""
    return f"{draw.count} x {draw.operator}({', '.join(map(str, draw.shape))}), {draw.dtype} on {draw.device}{where}"
