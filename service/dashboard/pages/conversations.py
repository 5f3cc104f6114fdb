"""One conversation of a run with its model."""

import json
from contextlib import suppress
from typing import NamedTuple

from fastapi import Request, Response

from kernelloop.errors import NotFound

from ....agent.ledger import Proposal
from ....agent.turns import ToolAnswer, ToolCall
from ...api.context import PathId, PathNumber
from ...records.runs import Step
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
    turns = [
        (each, steps[each.number], _exchanges(each, members[place + 1 :], steps))
        for place, each in enumerate(members)
        if each.call is None
    ]
    return render(request, "runs/conversation.html", live=run.state != "done", run=run, number=number, turns=turns)


def _exchanges(proposal: Proposal, later: list[Proposal], steps: dict[int, Step]) -> list[Exchange]:
    """A turn's answers are stored with the next one."""
    following = next((each for each in later if each.turn), None)
    answers = following.turn.answers if following and following.turn else []
    sent = {each.call: steps[each.number] for each in later if following is None or each.number < following.number}
    return [
        Exchange(call.name, _arguments(call), answers[place] if place < len(answers) else None, sent.get(place))
        for place, call in enumerate(proposal.turn.calls if proposal.turn else [])
    ]


def _arguments(call: ToolCall) -> dict[str, str]:
    with suppress(ValueError, RecursionError, AttributeError):
        return {name: str(value) for name, value in json.loads(call.arguments or "{}").items()}
    return {"as written": call.arguments}
