"""The interface of a proposer."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..history import History
from ..ledger import Ending, Extras, Origin
from ..models.base import Tokens
from ..turns import Turn

NO_TOKENS, NO_EXTRAS = Tokens(), Extras()


@dataclass(frozen=True)
class Draft:
    """What a plan produced. The fields are those of a `Proposal`."""

    source: str | None = None
    skipped: str | None = None
    prompt: str | None = None
    reply: str | None = None
    spent: Tokens = NO_TOKENS
    conversation: int | None = None
    turn: Turn | None = None
    call: int | None = None
    extras: Extras = NO_EXTRAS


@dataclass(frozen=True)
class Intent:
    origin: Origin
    label: str
    write: Draft | Callable[[threading.Event], Draft | None]
    """The draft, or slow work for a thread of its own, which gives up once the event is set and may yield nothing."""
    parent: str | None = None
    most_tokens: tuple[int, int] = (0, 0)
    """Input and output that the writing may use. They are held back from the budget until it is done."""
    conversation: int | None = None


@dataclass(frozen=True)
class Stop:
    ending: Ending
    reason: str


class Proposer(Protocol):
    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | Stop | None:
        """Decide quickly what to try next. None means nothing until more verdicts are in.

        The decision follows from the history, so a resumed run takes up where it was. `underway` holds the plans
        that are still being written.
        """
        ...
