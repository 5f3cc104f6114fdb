"""The list of runs, and one run."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query, Request, Response

from ....agent.settings import RunSettings
from ....sandbox.options import Rank
from ...api.context import Cursor, PathId, PathNumber, server_of
from ...app.direct import DirectGateway
from ...records.runs import Run, Step
from ...store import runs
from ..charts import history
from ..family import family_tree
from ..listing import highlight
from ..page_route import page_router, see
from ..rendering import render
from ..visitors import Posted, Visiting
from ..wording import state_text

_ROWS = 100
_DEEPEST_INDENT = 8

router = page_router()


@router.get("/runs")
def run_list(request: Request, visitor: Visiting, cursor: Cursor = None) -> Response:
    return render(
        request, "runs/list.html", live=cursor is None, page=visitor.gateway.runs.page(cursor, 30), cursor=cursor
    )


@router.get("/runs/{run_id}")
def run_page(request: Request, visitor: Visiting, run_id: PathId, page: Annotated[int, Query(ge=1)] = 1) -> Response:
    gateway = visitor.gateway
    run = gateway.runs.get(run_id)
    with gateway.service.database.read() as connection:
        everything = runs.steps(connection, run_id)
    # A turn that only calls tools is shown in its conversation.
    steps = [step for step in everything if step.attempt or step.proposal.skipped or not step.proposal.conversation]
    talks = Counter(x.proposal.conversation for x in everything if x.proposal.conversation and x.proposal.call is None)
    rank = run.settings.options.rank if any(step.attempt and step.attempt.device_ratio for step in steps) else "call"
    tree = family_tree(steps)
    pages = max(1, -(-len(tree) // _ROWS))
    page = min(page, pages)
    counts = Counter(state_text(step.attempt) if step.attempt else "skipped" for step in steps if _is_settled(step))
    return render(
        request,
        "runs/run.html",
        live=run.state != "done",
        run=run,
        counts=[f"{count:,} {state}" for state, count in counts.most_common()],
        seconds=_seconds(run, steps),
        limits=_limits(run.settings),
        chart=history(steps, {"eager": 1.0} | _compile_baseline(gateway, steps, rank), rank),
        rank=rank,
        conversations=sorted(talks.items()),
        tree=tree[(page - 1) * _ROWS : page * _ROWS],
        deepest=_DEEPEST_INDENT,
        page=page,
        pages=pages,
    )


@router.get("/runs/{run_id}/proposals/{number}")
def proposal_page(request: Request, visitor: Visiting, run_id: PathId, number: PathNumber) -> Response:
    """For a proposal that has no attempt, such as a reply with no code in it."""
    with visitor.gateway.service.database.read() as connection:
        run = runs.header(connection, run_id)
        proposal, attempt_id = runs.proposal(connection, run_id, number)
    if attempt_id is not None:
        return see(f"/attempts/{attempt_id}")
    if proposal.turn is not None:
        return see(f"/runs/{run_id}/conversations/{proposal.conversation}#turn-{number}")
    source = proposal.source and highlight(proposal.source)
    return render(request, "runs/proposal.html", run=run, proposal=proposal, source=source)


@router.post("/runs/{run_id}/stop")
def stop(visitor: Visiting, _: Posted, run_id: PathId) -> Response:
    return see(f"/runs/{visitor.gateway.runs.stop(run_id).id}")


@router.post("/runs/{run_id}/resume")
def resume(request: Request, visitor: Visiting, _: Posted, run_id: PathId) -> Response:
    return see(f"/runs/{server_of(request).host.resume(visitor.caller, run_id).id}")


def _is_settled(step: Step) -> bool:
    return bool(step.attempt.status if step.attempt else step.proposal.skipped)


def _seconds(run: Run, steps: Sequence[Step]) -> float:
    """Pauses between a stop and a resume are left out."""
    if run.outcome:
        return run.outcome.seconds
    last = next((step for step in reversed(steps) if step.attempt), None)
    before, since = (last.proposal.seconds, last.attempt.created_at) if last and last.attempt else (0, run.created_at)
    return before + (0 if run.state == "interrupted" else (datetime.now(UTC) - since).total_seconds())


def _limits(settings: RunSettings) -> list[str]:
    wording = {
        "attempts": "{:,} attempt" + "s" * (settings.attempts != 1),
        "seconds": "{:,.0f} s",
        "tokens": "{:,} tokens",
        "dollars": "${:,.2f}",
        "target": "a target of {:g}\N{MULTIPLICATION SIGN}",
        "plateau": "{} in a row with no gain",
    }
    return [text.format(value) for name, text in wording.items() if (value := getattr(settings, name))]


def _compile_baseline(gateway: DirectGateway, steps: Sequence[Step], rank: Rank) -> dict[str, float]:
    """torch.compile over eager: as timed beside the winner, or until then as a candidate of the built-in proposer."""
    timed = [(step.proposal, step.attempt) for step in steps if step.attempt and step.attempt.ratio]
    for attempt in [attempt for proposal, attempt in reversed(timed) if proposal.origin == "confirmation"][:3]:
        verdict = gateway.get(attempt.id).verdict
        speedups = verdict and (verdict.device_speedup if rank == "device" else verdict.speedup)
        if speedups and {"eager", "compile"} <= speedups.keys():
            return {"compile": speedups["eager"].ratio / speedups["compile"].ratio}
    for proposal, attempt in timed:
        if proposal.origin == "builtin" and proposal.label.startswith("torch.compile"):
            return {"compile": attempt.ranked_ratio(rank)}
    return {}
