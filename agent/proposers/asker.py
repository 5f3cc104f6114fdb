"""Asks the model for a run: within its budget, and learning from each failure what its server can take."""

import threading
from collections.abc import Sequence

from ..brief import Brief
from ..history import History
from ..models.base import LanguageModel, ModelError, ModelReply, Prompt
from ..prompts.rendering import Prompts
from ..settings import REPLY_TOKENS, RunSettings
from .base import Intent, Stop
from .budget import affordable_reply

MOST_FAILED_CALLS = 6
MOST_FRUITLESS_REPLIES = 25
LARGEST_CAP = 128_000


class Asker:
    def __init__(self, model: LanguageModel, settings: RunSettings, prompts: Prompts, brief: Brief) -> None:
        self.model, self.settings, self.prompts, self.brief = model, settings, prompts, brief
        self._room: int | None = None
        self._cap = settings.reply_tokens
        self._failed_calls = 0
        self._asked_before: int | None = None
        """A resumed run gets a fresh chance."""
        self._stop: Stop | None = None

    @property
    def room(self) -> int | None:
        """The most tokens for a prompt, once one has been too long or the server has named its limit."""
        named = self.model.limits.request
        return min(filter(None, [self._room, named and named - min(named // 4, self._cap)]), default=None)

    def last_round(self, history: History) -> Stop | None:
        rounds = self.settings.rounds
        if rounds and sum(entry.proposal.origin == "model" for entry in history.tries) >= rounds:
            return Stop("attempts", f"The model has had its {rounds} round{'s' * (rounds > 1)}.")
        return None

    def ending(self, history: History) -> Stop | None:
        asked = [entry.proposal for entry in history.tries if entry.proposal.origin == "model"]
        self._asked_before = len(asked) if self._asked_before is None else self._asked_before
        latest = asked[self._asked_before :][-MOST_FRUITLESS_REPLIES:]
        if sum(proposal.skipped is not None for proposal in latest) == MOST_FRUITLESS_REPLIES:
            return Stop("plateau", f"The last {MOST_FRUITLESS_REPLIES} replies held no new candidate.")
        return self._stop or self.last_round(history)

    def cap_for(self, prompt: Prompt, history: History, underway: Sequence[Intent]) -> int | Stop | None:
        wanted = self.model.limits.cap_for(prompt, self._cap)
        return affordable_reply(self.settings, history, underway, prompt.tokens, wanted)

    def ask(self, prompt: Prompt, cap: int, give_up: threading.Event) -> ModelReply:
        reply = self.model.ask(prompt, cap, give_up)
        if reply.error is not None:
            self._learn_from(reply.error, prompt, cap)
            return reply
        self._failed_calls = 0
        if reply.cut_off and cap == self._cap and self.settings.reply_tokens == REPLY_TOKENS and self.room is None:
            self._cap = min(2 * cap, LARGEST_CAP)
        return reply

    def _learn_from(self, error: ModelError, prompt: Prompt, cap: int) -> None:
        self._failed_calls += 1
        if error.fault == "too_long" and self.model.limits.request:
            self._room = prompt.tokens * 3 // 4  # The cap was already as short as is of use.
        elif error.fault == "too_long":
            # Servers count the cap on the reply towards the context too, and the larger part is the likelier cause.
            self._room = (
                prompt.tokens * 3 // 4 if 4 * prompt.tokens > cap else self.room or self.settings.conversation_tokens
            )
            self._cap = max(cap // 2, min(cap, 1024))
        if error.fault == "refused" or (error.fault == "no_tools" and self.settings.tools):
            self._stop = Stop("refused", str(error))
        elif error.fault == "unavailable" or self._failed_calls >= MOST_FAILED_CALLS:
            self._stop = Stop("error", str(error))
