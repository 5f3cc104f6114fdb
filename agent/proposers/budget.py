"""Keeps a run within its tokens and dollars, by holding back what each request could cost before it is sent."""

import math
from collections.abc import Sequence

from ..history import History
from ..settings import RunSettings
from .base import Intent, Stop

SHORTEST_USEFUL_REPLY = 256


def affordable_reply(
    settings: RunSettings, history: History, underway: Sequence[Intent], prompt_tokens: int, wanted: int
) -> int | Stop | None:
    """The cap for the next reply. None means that it depends on what the requests underway turn out to cost."""
    asked = prompt_tokens + sum(plan.most_tokens[0] for plan in underway)
    promised = sum(plan.most_tokens[1] for plan in underway)
    by_tokens = settings.tokens - history.tokens - asked - promised if settings.tokens else math.inf
    by_dollars = math.inf
    if settings.dollars:
        left = settings.dollars - history.dollars - (settings.worst_cost(asked, promised) or 0.0)
        by_dollars = left * 1e6 / settings.output_price if settings.output_price else math.copysign(math.inf, left)
    room = min(by_tokens, by_dollars)
    if room >= wanted:
        return wanted
    if underway:
        return None
    # A reply that is cut off is money wasted, so there must be room for one like those before it.
    lengths = sorted(entry.proposal.output_tokens for entry in history.entries if entry.proposal.reply)
    if room >= max(SHORTEST_USEFUL_REPLY, lengths[len(lengths) // 2] if lengths else 0):
        return int(room)
    if by_tokens <= by_dollars:
        return Stop("tokens", f"Another request would not fit the limit of {settings.tokens:,} tokens.")
    return Stop("dollars", f"Another request would not fit the limit of ${settings.dollars:g}.")
