"""One conversation of a run with its model."""

import json
from contextlib import suppress
from typing import NamedTuple

from fastapi import Request, Response

from kernelloop.errors import KernelloopError, NotFound

from ....agent.brief import Brief
from ....agent.conversation.proposer import MOST_CALLS
from ....agent.conversation.threads import threads_of
from ....agent.conversation.tool_context import MustCompile, MustJudge, RunToolContext
from ....agent.history import History
from ....agent.ledger import Proposal
from ....agent.prompts.rendering import Prompts
from ....agent.tools.bound import run_call
from ....agent.tools.kernel_tools import KernelTools
from ....agent.turns import ToolAnswer, ToolCall
from ....sandbox.verdict import ProblemReport
from ...api.context import PathId, PathNumber
from ...app.direct import DirectGateway
from ...ledger import all_entries
from ...records.runs import Run, Step
from ...store import runs
from ..page_route import page_router
from ..rendering import render
from ..visitors import Visiting

router = page_router()


class Exchange(NamedTuple):
    """A call of a tool, and what came of it so far."""

    name: str
    arguments: dict[str, str]
    answer: ToolAnswer | None
    step: Step | None


@router.get("/runs/{run_id}/conversations/{number}")
def conversation_page(request: Request, visitor: Visiting, run_id: PathId, number: PathNumber) -> Response:
    with visitor.gateway.service.database.read() as connection:
        run = runs.get(connection, run_id)
        members = runs.conversation(connection, run.id, number)
        steps = {step.proposal.number: step for step in runs.steps(connection, run.id)}
    if not members:
        raise NotFound(f"This run has no conversation {number}.")
    refusals = _last_refusals(visitor.gateway, run, number) if _ends_in_calls(members) else {}
    turns = [
        (each, steps[each.number], _exchanges(each, members[place + 1 :], steps, refusals))
        for place, each in enumerate(members)
        if each.call is None
    ]
    return render(request, "runs/conversation.html", live=run.state != "done", run=run, number=number, turns=turns)


def _exchanges(
    proposal: Proposal, later: list[Proposal], steps: dict[int, Step], refusals: dict[int, ToolAnswer]
) -> list[Exchange]:
    """A turn's answers are stored with the next one."""
    following = next((each for each in later if each.turn), None)
    answers = dict(enumerate(following.turn.answers)) if following and following.turn else refusals
    sent = {each.call: steps[each.number] for each in later if following is None or each.number < following.number}
    return [
        Exchange(call.name, _arguments(call), answers.get(place), sent.get(place))
        for place, call in enumerate(proposal.turn.calls if proposal.turn else [])
    ]


def _ends_in_calls(members: list[Proposal]) -> bool:
    """Whether the last turn has calls that sent no candidate."""
    last = next((each for each in reversed(members) if each.turn), None)
    return bool(last and last.turn and len(last.turn.calls) > sum(each.number > last.number for each in members))


def _last_refusals(gateway: DirectGateway, run: Run, number: int) -> dict[int, ToolAnswer]:
    """No turn holds the answers to the last calls. They follow from the run's history, as when it is resumed."""
    history = History(all_entries(gateway.runs, run.id))
    thread = next(each for each in threads_of(history) if each.number == number)
    brief = Brief.of(gateway.problem(run.problem_id), ProblemReport(), run.settings.options)
    tools, found = KernelTools(_ContextWithoutAudit(brief, None, history, thread), Prompts()), {}
    for place, call in enumerate(thread.turns[-1].calls[:MOST_CALLS]):
        try:
            with suppress(MustCompile, MustJudge):
                if place not in thread.sent:
                    run_call(tools, call)
        except KernelloopError as error:
            found[place] = ToolAnswer(call=call.id, text=str(error), is_error=True)
    return found


class _ContextWithoutAudit(RunToolContext):
    """A page must not start the audit that describing the problem takes."""

    def brief(self, *_: object, **__: object) -> Brief:
        raise MustCompile


def _arguments(call: ToolCall) -> dict[str, str]:
    with suppress(ValueError, RecursionError, AttributeError):
        return {name: str(value) for name, value in json.loads(call.arguments or "{}").items()}
    return {"as written": call.arguments}
