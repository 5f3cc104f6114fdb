"""One request for each candidate: to repair a failure, else to refine one of the best, else for a new idea."""

import threading
from collections.abc import Sequence
from functools import partial

from ..history import History, has_failed
from ..ledger import Entry
from ..models.base import Prompt, storable
from .asker import Asker
from .base import Draft, Intent, Stop
from .replies import NoCandidate, candidate_in, idea_in

NEW_IDEA_EVERY = 5
RECENT_BY_ROOM = {2: 8, 1: 4, 0: 2}
"""A prompt is rendered with less and less room until it fits. This is how many recent attempts each one lists."""


class ModelProposer:
    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._prompts, self._brief, self._settings = asker.prompts, asker.brief, asker.settings

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | Stop | None:
        if ending := self._asker.ending(history):
            return ending
        asked = [entry for entry in history.tries if entry.proposal.origin == "model"]
        turn = len(asked) + len(underway)
        if parent := self._to_repair(history, underway):
            kind, label = "repair", f"repair of {parent.proposal.number}"
        elif (turn + 1) % NEW_IDEA_EVERY and (parent := self._to_refine(history, underway)):
            kind, label = "refine", f"refinement of {parent.proposal.number}"
        else:
            kind, label = "draft", "new idea"
        prompt = self._prompt(kind, parent, history, turn)
        cap = self._asker.cap_for(prompt, history, underway)
        if not isinstance(cap, int):
            return cap
        return Intent(
            "model", label, partial(self._write, prompt, cap), parent and parent.attempt, (prompt.tokens, cap)
        )

    def _to_repair(self, history: History, underway: Sequence[Intent]) -> Entry | None:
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

    def _to_refine(self, history: History, underway: Sequence[Intent]) -> Entry | None:
        """Chooses the candidate to refine.

        The second best gets half as many turns as the best, the third a third, and so on.
        """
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

        limit = min(self._settings.prompt_tokens, self._asker.room or self._settings.prompt_tokens)
        return next((one for one in map(rendered, RECENT_BY_ROOM) if one.tokens <= limit), None) or rendered(0)

    def _write(self, prompt: Prompt, cap: int, give_up: threading.Event) -> Draft:
        reply = self._asker.ask(prompt, cap, give_up)
        draft = partial(Draft, prompt=prompt.text, spent=reply.spent)
        if reply.error is not None:
            return draft(skipped=str(reply.error))
        try:
            return draft(candidate_in(reply.text, self._brief.entry_point, cut_off=reply.cut_off), reply=reply.text)
        except NoCandidate as reason:
            return draft(skipped=str(reason), reply=reply.text)
