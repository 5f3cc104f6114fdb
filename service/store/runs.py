"""Runs and their proposals."""

import json
import time
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from kernelloop.errors import NotFound, Refused

from ...agent.ledger import PROPOSAL_TAKEN, Entry, Outcome, Proposal, Reservation
from ...agent.settings import RunSettings
from ...sandbox.options import Rank
from ...sandbox.verdict import Verdict
from ..records.attempts import AttemptSummary
from ..records.common import Page
from ..records.ids import new_id
from ..records.runs import Run, Step
from .attempts import SUMMARIES, as_summary, best_among
from .db.database import insert_new
from .db.schema import attempts, problems, proposals, reservations, runs, verdicts

SILENT_SECONDS = 20.0
DELETED_STUDY = ""
"""The `study` of a run that has outlasted its own. It is not a user's run until someone resumes it."""
_TEXTS = {"source", "prompt", "reply", "turn"}
"""Kept apart from the rest of a proposal, so that a long run's outline is quick to read."""
_RUNS = select(runs, problems.c.name.label("problem")).join_from(runs, problems)


def add(connection: Connection, problem_id: str, settings: RunSettings, hardware: str, who: str, hosted: bool) -> str:
    run_id, now = new_id(), time.time()
    row = {"id": run_id, "problem_id": problem_id, "hardware": hardware, "submitter": who, "hosted": hosted}
    state = {"stop_requested": False, "created_at": now, "seen_at": now, "settings": settings.model_dump_json()}
    connection.execute(insert(runs), row | state)
    return run_id


def get(connection: Connection, run_id: str) -> Run:
    return _run(connection, header(connection, run_id))


def header(connection: Connection, run_id: str) -> Row[Any]:
    """The run's own row, which costs the same however long the run is."""
    row = connection.execute(_RUNS.where(runs.c.id == run_id)).first()
    if row is None:
        raise NotFound(f"There is no run {run_id!r}.", "unknown_run")
    return row


def page(
    connection: Connection,
    cursor: str | None = None,
    limit: int = 50,
    *,
    problem_digest: str | None = None,
    submitter: str | None = None,
    done: bool | None = None,
) -> Page[Run]:
    query = _RUNS.order_by(runs.c.id.desc()).limit(limit + 1)
    if cursor is not None:
        query = query.where(runs.c.id < cursor)
    if problem_digest is not None:
        query = query.where(problems.c.digest == problem_digest)
    if submitter is not None:
        query = query.where(runs.c.submitter == submitter)
    if done is not None:
        query = query.where(runs.c.finished_at.is_not(None) if done else runs.c.finished_at.is_(None))
    rows = connection.execute(query).all()
    items = [_run(connection, row) for row in rows[:limit]]
    return Page[Run](items=items, next=items[-1].id if len(rows) > limit else None)


def of_study(connection: Connection, study_id: str) -> list[Run]:
    rows = connection.execute(_RUNS.where(runs.c.study == study_id).order_by(runs.c.id)).all()
    return [_run(connection, row) for row in rows]


def reopen(connection: Connection, run_id: str, settings: RunSettings | None, *, hosted: bool = False) -> None:
    values = {"outcome": None, "finished_at": None, "stop_requested": False, "hosted": hosted}
    values["study"] = func.nullif(runs.c.study, DELETED_STUDY)
    _change(connection, run_id, **values, **({"settings": settings.model_dump_json()} if settings else {}))
    touch(connection, run_id)


def touch(connection: Connection, run_id: str) -> None:
    _change(connection, run_id, seen_at=time.time())


def request_stop(connection: Connection, run_id: str) -> None:
    _change(connection, run_id, stop_requested=True)


def finish(connection: Connection, run_id: str, outcome: Outcome) -> None:
    if outcome.best is not None and not (outcome.best.isalnum() and _best(connection, run_id, outcome)):
        raise Refused("The winner must be a correct, timed attempt of this run.", "bad_outcome")
    _change(connection, run_id, outcome=outcome.model_dump_json(), finished_at=time.time())


def take_over_hosted(connection: Connection) -> list[str]:
    """The hosted runs whose server has gone silent. They are the caller's now."""
    silent = (runs.c.finished_at.is_(None), runs.c.hosted, runs.c.seen_at < time.time() - SILENT_SECONDS)
    return list(connection.scalars(update(runs).where(*silent).values(seen_at=time.time()).returning(runs.c.id)))


def hand_over(connection: Connection, run_id: str) -> None:
    """Let the next server take a hosted run over without waiting."""
    _change(connection, run_id, seen_at=0.0)


def save(connection: Connection, run_id: str, proposal: Proposal) -> None:
    row = {"run": run_id, "number": proposal.number, "cost": proposal.cost}
    row["tokens"] = proposal.input_tokens + proposal.output_tokens
    row["outline"] = json.dumps(proposal.model_dump(exclude=_TEXTS))
    row["texts"] = json.dumps({name: _storable(value) for name, value in proposal.model_dump(include=_TEXTS).items()})
    connection.execute(insert_new(connection, proposals), row)
    stored = select(proposals.c.outline, proposals.c.texts).filter_by(run=run_id, number=proposal.number)
    if connection.execute(stored).one() != (row["outline"], row["texts"]):
        message = (
            f"Another loop is driving run {run_id}, and has made its proposal {proposal.number}. This one ends here."
        )
        raise Refused(message, PROPOSAL_TAKEN, 409)
    if proposal.ticket is not None:
        connection.execute(delete(reservations).filter_by(run=run_id, ticket=proposal.ticket))


def reserve(connection: Connection, run_id: str, reservation: Reservation) -> None:
    row = {"run": run_id, "ticket": reservation.ticket, "content": json.dumps(reservation.model_dump())}
    connection.execute(insert_new(connection, reservations), row)


def proposal(connection: Connection, run_id: str, number: int, *, lock: bool = False) -> tuple[Proposal, str | None]:
    """With the id of its attempt."""
    query = select(proposals).filter_by(run=run_id, number=number)
    row = connection.execute(query.with_for_update() if lock else query).first()
    if row is None:
        raise NotFound(f"Run {run_id} has no proposal {number}.", "unknown_proposal")
    return _proposal(row), row.attempt


def link(connection: Connection, run_id: str, number: int, attempt_id: str) -> None:
    connection.execute(update(proposals).filter_by(run=run_id, number=number).values(attempt=attempt_id))


def proposal_of(connection: Connection, attempt_id: str) -> Proposal | None:
    row = connection.execute(select(proposals).filter_by(attempt=attempt_id)).first()
    return _proposal(row) if row else None


def request_behind(connection: Connection, attempt_id: str) -> Proposal | None:
    """The prompt and reply that an attempt's source came from, through any confirming and tuning."""
    found = select(proposals).filter_by(attempt=attempt_id)
    while row := connection.execute(found).first():
        made, earlier = _proposal(row), select(proposals).where(proposals.c.run == row.run)
        if made.prompt is not None:
            return made
        if made.call is not None:
            turns = (each for each in conversation(connection, row.run, made.conversation or 0) if each.turn)
            return next((each for each in reversed([*turns]) if each.number < made.number), None)
        if made.origin not in ("confirmation", "tuner") or made.parent is None:
            break
        found = earlier.where(proposals.c.attempt == made.parent, proposals.c.number < made.number)
    return None


def conversation(connection: Connection, run_id: str, number: int) -> list[Proposal]:
    """Its turns, and the candidates that their calls sent."""
    outlines = connection.execute(select(proposals.c.number, proposals.c.outline).filter_by(run=run_id))
    its_own = [row.number for row in outlines if json.loads(row.outline).get("conversation") == number]
    found = select(proposals).where(proposals.c.run == run_id, proposals.c.number.in_(its_own))
    return [_proposal(row) for row in connection.execute(found.order_by(proposals.c.number))]


def entries(connection: Connection, run_id: str, after: int = 0, limit: int | None = None) -> list[Entry]:
    query = select(proposals, verdicts.c.verdict).outerjoin(verdicts, verdicts.c.attempt == proposals.c.attempt)
    query = query.where(proposals.c.run == run_id, proposals.c.number > after).order_by(proposals.c.number)
    return [
        Entry(
            proposal=_proposal(row),
            attempt=row.attempt,
            verdict=Verdict.model_validate_json(row.verdict) if row.verdict else None,
        )
        for row in connection.execute(query.limit(limit))
    ]


def steps(connection: Connection, run_id: str) -> list[Step]:
    """The whole run in outline, by number."""
    outline = select(proposals.c.outline, proposals.c.attempt).filter_by(run=run_id).order_by(proposals.c.number)
    rows = connection.execute(outline).all()
    made = {row.id: as_summary(row) for row in connection.execute(SUMMARIES.where(attempts.c.run == run_id))}
    return [Step(proposal=Proposal(**json.loads(row.outline)), attempt=made.get(row.attempt)) for row in rows]


def is_silent(row: Row[Any]) -> bool:
    return row.seen_at < time.time() - SILENT_SECONDS


def _change(connection: Connection, run_id: str, **values: object) -> None:
    connection.execute(update(runs).where(runs.c.id == run_id).values(values))


def _storable(value: Any) -> Any:
    """A reply that was cut off can end in half a character."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _proposal(row: Row[Any]) -> Proposal:
    return Proposal(**json.loads(row.outline), **json.loads(row.texts))


def _best(connection: Connection, run_id: str, outcome: Outcome | None, rank: Rank = "call") -> AttemptSummary | None:
    which = attempts.c.board.is_not(None)
    if outcome is not None:
        which = attempts.c.low.is_not(None) & (attempts.c.id == outcome.best)
    return next(iter(best_among(connection, (attempts.c.run == run_id) & which, 1, rank)), None)


def _run(connection: Connection, row: Row[Any]) -> Run:
    is_judged = func.nullif(attempts.c.status, "infra_error")
    totals = select(func.count(), func.count(is_judged), func.sum(proposals.c.tokens), func.sum(proposals.c.cost))
    totals = totals.outerjoin_from(proposals, attempts).where(proposals.c.run == row.id)
    count, judged, tokens, cost = connection.execute(totals).one()
    underway = connection.scalars(select(reservations.c.content).filter_by(run=row.id)).all()
    outcome = Outcome.model_validate_json(row.outcome) if row.outcome else None
    state = "interrupted" if is_silent(row) else "stopping" if row.stop_requested else "running"
    settings = RunSettings.model_validate_json(row.settings)
    return Run.model_validate(
        row._asdict()
        | {"state": "done" if outcome else state, "settings": settings, "outcome": outcome}
        | {"study": None if row.study == DELETED_STUDY else row.study}
        | {"proposals": count, "judged": judged, "tokens": int(tokens or 0), "cost": cost}
        | {"best": _best(connection, row.id, outcome, settings.options.rank)}
        | {"underway": [json.loads(each) for each in underway]}
    )
