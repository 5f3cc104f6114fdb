"""Asks a model: to repair a failure while that is worth it, else to refine one of the best, else for a new idea."""

import threading
from collections.abc import Sequence
from functools import partial

from ..brief import Brief
from ..history import History, has_failed
from ..ledger import Entry
from ..models.base import LanguageModel, ModelError, Prompt, estimate_tokens, storable
from ..prompts.rendering import Prompts
from ..settings import RunSettings
from .base import Draft, Plan, Stop
from .budget import affordable_reply
from .replies import NoCandidate, candidate_in, idea_in

NEW_IDEA_EVERY = 5
MOST_FAILED_CALLS = 5
MOST_FRUITLESS_REPLIES = 25
RECENT_BY_ROOM = {2: 8, 1: 4, 0: 2}
"""A prompt is rendered with less and less room until it fits. This is how many recent attempts each one lists."""


class ModelProposer:
    def __init__(self, model: LanguageModel, prompts: Prompts, brief: Brief, settings: RunSettings) -> None:
        self._model, self._prompts, self._brief, self._settings = model, prompts, brief, settings
        self._prompt_tokens, self._reply_tokens = settings.prompt_tokens, settings.reply_tokens
        self._failed_calls = 0
        self._asked_before: int | None = None
        """A resumed run gets a fresh chance."""
        self._stop: Stop | None = None

    def plan(self, history: History, underway: Sequence[Plan]) -> Plan | Stop | None:
        if self._stop is not None:
            return self._stop
        asked = [entry.proposal for entry in history.tries if entry.proposal.origin == "model"]
        self._asked_before = len(asked) if self._asked_before is None else self._asked_before
        latest = asked[self._asked_before :][-MOST_FRUITLESS_REPLIES:]
        if sum(proposal.skipped is not None for proposal in latest) == MOST_FRUITLESS_REPLIES:
            return Stop("plateau", f"The last {MOST_FRUITLESS_REPLIES} replies held no new candidate.")
        turn = len(asked) + len(underway)
        if parent := self._to_repair(history, underway):
            kind, label = "repair", f"repair of {parent.proposal.number}"
        elif (turn + 1) % NEW_IDEA_EVERY and (parent := self._to_refine(history, underway)):
            kind, label = "refine", f"refinement of {parent.proposal.number}"
        else:
            kind, label = "draft", "new idea"
        prompt = self._prompt(kind, parent, history, turn)
        size = estimate_tokens(prompt.text)
        cap = affordable_reply(self._settings, history, underway, size, self._reply_tokens)
        if not isinstance(cap, int):
            return cap
        return Plan("model", label, partial(self._write, prompt, cap), parent and parent.attempt, (size, cap))

    def _to_repair(self, history: History, underway: Sequence[Plan]) -> Entry | None:
        taken = {plan.parent for plan in underway}
        for entry in reversed(history.tries):
            if not has_failed(entry) or entry.proposal.origin == "tuner" or entry.attempt in taken:
                continue
            if any(child.proposal.skipped is None for child in history.children_of(entry)):
                continue
            spent, link = 0, entry
            while link is not None and has_failed(link):
                spent += sum(child.proposal.reply is not None for child in history.children_of(link))
                link = history.parent_of(link)
            if spent < self._settings.repairs:
                return entry
        return None

    def _to_refine(self, history: History, underway: Sequence[Plan]) -> Entry | None:
        """The second best gets half as many turns as the best, the third a third, and so on."""
        parents = [entry.proposal.parent for entry in history.tries if entry.proposal.origin == "model"]
        parents += [plan.parent for plan in underway]
        beam = history.beam(self._settings.beam)
        claims = [(parents.count(entry.attempt) + 1) * rank for rank, entry in enumerate(beam, 1)]
        return beam[claims.index(min(claims))] if beam else None

    def _prompt(self, kind: str, parent: Entry | None, history: History, turn: int) -> Prompt:
        replies = [entry for entry in history.tries if entry.proposal.origin == "model" and entry != parent]
        values = {
            "brief": self._brief,
            "turn": turn,
            "parent": parent,
            "grandparent": parent and history.parent_of(parent),
            "best": next(iter(history.ranking()), None),
        }

        def rendered(room: int) -> Prompt:
            recent = [(entry, idea_in(entry.proposal.reply or "")) for entry in replies[-RECENT_BY_ROOM[room] :]]
            system = self._prompts.render("system.md.j2", brief=self._brief, room=room)
            request = self._prompts.render(f"{kind}.md.j2", room=room, recent=recent, **values)
            return Prompt(storable(system), storable(request))

        fitting = (one for one in map(rendered, RECENT_BY_ROOM) if estimate_tokens(one.text) <= self._prompt_tokens)
        return next(fitting, None) or rendered(0)

    def _write(self, prompt: Prompt, cap: int, give_up: threading.Event) -> Draft:
        reply = self._model.ask(prompt, cap, give_up)
        draft = partial(Draft, prompt=prompt.text, input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
        if reply.error is not None:
            self._learn_from(reply.error, estimate_tokens(prompt.text), cap)
            return draft(skipped=str(reply.error))
        self._failed_calls = 0
        try:
            return draft(candidate_in(reply.text, self._brief.entry_point, cut_off=reply.cut_off), reply=reply.text)
        except NoCandidate as reason:
            return draft(skipped=str(reason), reply=reply.text)

    def _learn_from(self, error: ModelError, prompt_tokens: int, cap: int) -> None:
        self._failed_calls += 1
        if error.fault == "too_long":  # Servers count the cap on the reply towards the context too.
            self._prompt_tokens, self._reply_tokens = prompt_tokens * 3 // 4, max(cap // 2, min(cap, 1024))
        if error.fault == "refused":
            self._stop = Stop("refused", str(error))
        elif error.fault == "unavailable" or self._failed_calls >= MOST_FAILED_CALLS:
            self._stop = Stop("error", str(error))
