"""Keeps several conversations going: runs each one's calls, tells it the results and the news, and asks for more."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kernelloop.errors import KernelloopError

from ...sandbox.verdict import ProblemReport
from ..history import History
from ..ledger import Entry
from ..models.base import ModelReply, Prompt, storable
from ..proposers.asker import Asker
from ..proposers.base import Draft, Intent, Proposer, Stop
from ..proposers.model import RECENT_BY_ROOM
from ..proposers.replies import NoCandidate, candidate_in, idea_in
from ..tools.bound import as_text, run_call, specs_of
from ..tools.kernel_tools import KernelTools
from ..turns import ToolAnswer, Turn
from .threads import Thread, threads_of
from .tool_context import MustCompile, MustJudge, RunToolContext

MOST_IDLE_TURNS = 8
"""That many turns without a candidate count as one attempt, so that a limit on attempts ends any run."""
MOST_CALLS = 8
_FULL = 0.85
"""Of its room, the share at which a conversation is asked for its notes."""


class Conversations:
    def __init__(
        self,
        asker: Asker,
        one_shot: Proposer,
        compile_reference: Callable[[], ProblemReport],
        note: Callable[[str], None],
    ) -> None:
        """`one_shot` takes over where tools cannot be used."""
        self._asker, self._one_shot, self._compile_reference, self._note = asker, one_shot, compile_reference, note
        self._compiled: ProblemReport | None = None
        self._overflowed: set[int] = set()
        self._has_tools = True

    def plan(self, history: History, underway: Sequence[Intent]) -> Intent | Stop | None:
        if not self._has_tools:
            return self._one_shot.plan(history, underway)
        if ending := self._asker.last_round(history):
            return ending
        threads, busy = threads_of(history), {plan.conversation for plan in underway}
        live = [thread for thread in threads if self._is_live(thread)]
        ready: list[tuple[Thread, list[ToolAnswer]]] = []
        # Calls come first, whatever the budget: they are paid for.
        for thread in sorted(live, key=lambda thread: thread.latest.proposal.number):
            if thread.number not in busy:
                found = self._run_calls(history, thread)
                if isinstance(found, Intent):
                    return found
                ready += [] if thread.is_waiting else [(thread, found)]
        if ending := self._asker.ending(history):
            return ending
        if ready:
            return self._go_on(history, underway, *ready[0])
        if len({thread.number for thread in live} | busy - {None}) < self._asker.settings.parallel:
            return self._open(history, underway, threads)
        return None

    @property
    def _room(self) -> int:
        return min(self._asker.settings.conversation_tokens, self._asker.room or 2**31)

    def _is_live(self, thread: Thread) -> bool:
        last = thread.turns[-1]
        return not last.is_summary and last.api == self._asker.model.api and thread.number not in self._overflowed

    def _context(self, history: History, thread: Thread) -> RunToolContext:
        return RunToolContext(self._asker.brief, self._compiled, history, thread)

    def _run_calls(self, history: History, thread: Thread) -> list[ToolAnswer] | Intent:
        """Answers every tool call of the last turn.

        Returns an `Intent` instead if something must be judged or compiled first.
        """
        context, sent, answers = self._context(history, thread), thread.sent, []
        for place, call in enumerate(thread.turns[-1].calls):
            try:
                if place >= MOST_CALLS:
                    raise KernelloopError(f"The call was not run. A turn may make {MOST_CALLS} calls.")
                tools = KernelTools(context, self._asker.prompts)
                text = as_text(context.result(sent[place])) if place in sent else run_call(tools, call)
                answers.append(ToolAnswer(call=call.id, text=storable(_cut(text, self._room))))
            except KernelloopError as error:
                answers.append(ToolAnswer(call=call.id, text=storable(str(error)), is_error=True))
            except MustCompile:
                return Intent("model", "compiling the reference", self._compile, conversation=thread.number)
            except MustJudge as new:
                draft = Draft(new.source, conversation=thread.number, call=place, extras=new.extras)
                label = idea_in(thread.latest.proposal.reply or "", 60) or call.name
                return Intent("model", label, draft, new.parent and new.parent.attempt)
        return answers

    def _compile(self, give_up: threading.Event) -> None:
        def compile_reference() -> None:
            try:
                self._compiled = self._compile_reference()
            except KernelloopError as error:
                self._compiled = ProblemReport.of_failure(error)

        (work := threading.Thread(target=compile_reference, daemon=True)).start()
        while work.is_alive() and not give_up.is_set():
            work.join(0.1)

    def _go_on(
        self, history: History, underway: Sequence[Intent], thread: Thread, answers: list[ToolAnswer]
    ) -> Intent | Stop | None:
        turns, context, best = thread.turns, self._context(history, thread), _best(history)
        is_news = best and best.proposal.conversation != thread.number and best.proposal.number != turns[-1].best_told
        failures = thread.failures_in_a_row
        values = {
            "uncalled": None if turns[-1].calls else thread.latest,
            "result": as_text(context.result(thread.latest)),
            "best": best if is_news else None,
            "is_stuck": failures and failures % (self._asker.settings.repairs + 1) == 0 and not thread.idle_turns,
            "is_idle": turns[-1].calls and thread.latest.proposal.skipped,
        }
        prompt = Prompt(turns[0].system or "", "", turns, answers, specs_of(self._tools), turns[-1].context_tokens)
        is_full = len(turns) > 1 and prompt.tokens > _FULL * self._room
        prompt = replace(prompt, request=self._render("next", is_full=is_full, **values))
        turn = Turn(api="", answers=answers, is_summary=is_full, best_told=best.proposal.number if best else 0)
        return self._request(history, underway, thread, prompt, turn)

    def _open(self, history: History, underway: Sequence[Intent], threads: list[Thread]) -> Intent | Stop | None:
        taken = [thread.number for thread in threads] + [plan.conversation or 0 for plan in underway]
        thread, best = Thread(max(taken, default=0) + 1), _best(history)
        followed = {each.turns[0].follows for each in threads}
        ended = next((x for x in threads if x.turns[-1].is_summary and x.number not in followed), None)
        tries = [entry for entry in history.tries if entry != best]
        given = next((entry for entry in tries[:1] if entry.proposal.origin == "user"), None)
        values = {"turn": thread.number - 1, "best": best, "parent": None, "given": given}
        notes = ended and _cut(ended.latest.proposal.reply or "", self._room)

        def rendered(room: int) -> Prompt:
            recent = [(entry, entry.proposal.label) for entry in tries[-RECENT_BY_ROOM[room] :]]
            request = self._render("opening", room=room, recent=recent, notes=notes, **values)
            return Prompt(self._render("system", room=room), request, tools=specs_of(self._tools))

        prompt = next((x for x in map(rendered, RECENT_BY_ROOM) if x.tokens <= self._room // 2), None) or rendered(0)
        told = best.proposal.number if best else 0
        turn = Turn(api="", system=prompt.system, follows=ended and ended.number, best_told=told)
        plan = self._request(history, underway, thread, prompt, turn)
        # A budget too small for a conversation may still pay for a single request.
        return self._one_shot.plan(history, underway) if isinstance(plan, Stop) and not threads else plan

    def _request(
        self, history: History, underway: Sequence[Intent], thread: Thread, prompt: Prompt, turn: Turn
    ) -> Intent | Stop | None:
        cap = self._asker.cap_for(prompt, history, underway)
        if not isinstance(cap, int):
            return cap
        label = f"conversation {thread.number}, turn {len(thread.turns) + 1}"
        last = self._context(history, thread).last_judged
        write = partial(self._write, prompt, cap, thread, turn.model_copy(update={"message": prompt.request}))
        return Intent("model", label, write, last and last.attempt, (prompt.tokens, cap), thread.number)

    def _write(self, prompt: Prompt, cap: int, thread: Thread, turn: Turn, give_up: threading.Event) -> Draft:
        reply = self._asker.ask(prompt, cap, give_up)
        draft = Draft(prompt=prompt.text, spent=reply.spent, conversation=thread.number)
        if reply.error is not None:
            if reply.error.fault == "too_long":
                self._overflowed |= {thread.number} if thread.entries else set()
            elif reply.error.fault == "no_tools" and self._has_tools:
                self._has_tools = False
                self._note("This server cannot call tools, so each candidate is asked for in one request.")
            return replace(draft, skipped=str(reply.error))
        heard = {"calls": [*reply.calls], "items": [*reply.items], "context_tokens": reply.context_tokens}
        turn = turn.model_copy(update={"api": self._asker.model.api, **heard})
        return self._with_candidate(replace(draft, reply=reply.text, turn=turn), reply, thread)

    def _with_candidate(self, draft: Draft, reply: ModelReply, thread: Thread) -> Draft:
        """Adds the candidate from the reply's text, since a model may write its file there and call no tool."""
        if reply.calls or (draft.turn and draft.turn.is_summary):
            is_idle = thread.idle_turns >= MOST_IDLE_TURNS
            return replace(draft, skipped=f"{MOST_IDLE_TURNS} turns brought no candidate." if is_idle else None)
        try:
            return replace(draft, source=candidate_in(reply.text, self._asker.brief.entry_point, cut_off=reply.cut_off))
        except NoCandidate as reason:
            return replace(draft, skipped=str(reason))

    @property
    def _tools(self) -> KernelTools:
        return KernelTools(self._context(History([]), Thread(0)), self._asker.prompts)

    def _render(self, name: str, **values: object) -> str:
        return storable(self._asker.prompts.render(f"conversation/{name}.md.j2", brief=self._asker.brief, **values))


def _best(history: History) -> Entry | None:
    return next(iter(history.ranking()), None)


def _cut(text: str, room: int) -> str:
    """Shortens a text to about a quarter of the conversation's context, and keeps both ends."""
    most = room * 2 // 3
    return text if len(text) <= most else f"{text[: most // 2]}\n[...]\n{text[-most // 2 :]}"
