"""The queue: one row for each unfinished attempt, audit or hosted study. Only a lease's holder can end its job."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, exists, func, insert, or_, select, update

from ...sandbox.options import Stage
from ..records.common import QueueState
from ..records.placement import Place
from .db.schema import attempts, jobs

JobKind = Literal["attempt", "audit", "study"]

SHARED_POOL = ""
"""Jobs for a server's worker. A command that judges in-process keeps its jobs in a pool of its own."""
STUDY_POOL = "studies"
"""Also for a server's worker. A study waits for its own attempts, so it must never take one of their slots."""
LEASE_SECONDS = 30.0
_LOOK_AHEAD = 128
"""How many of a submitter's jobs are searched for one whose judge is warm."""

_UNLEASED = {"state": "queued", "stage": None, "worker": None, "lease": None, "lease_until": None}


@dataclass(frozen=True)
class QueuedJob:
    id: str
    kind: JobKind
    place: Place
    lease: str
    losses: int
    """How many workers have died or gone silent while they held it."""
    retries: int
    """How many times it was put back after a fault of ours."""
    priority: int = 0
    fingerprint: str | None = None
    """Equal for attempts that may share a verdict."""
    submitter: str = ""
    problem_id: str | None = None
    """Of an attempt that has just been claimed."""
    overtook: bool = False
    """Whether it went before older jobs of its submitter."""


class Preference(NamedTuple):
    """A worker's wish for attempts that find their judge warm."""

    problems: Sequence[str] = ()
    """Their ids, the likeliest first."""
    in_order: Collection[tuple[str, int]] = ()
    """Submitters and priorities whose oldest job must go next all the same."""


NO_PREFERENCE = Preference()


class NewJob(NamedTuple):
    id: str
    place: Place
    priority: int
    fingerprint: str | None = None


_alike = (jobs.c.lane == bindparam("for_lane"), jobs.c.rank == bindparam("for_rank"))
_waiting = (jobs.c.pool == bindparam("for_pool"), jobs.c.state == "queued")
_TURNS = select(
    select(func.min(jobs.c.turn)).where(*_waiting, *_alike).scalar_subquery(),
    select(func.max(jobs.c.turn)).where(jobs.c.submitter == bindparam("who"), *_alike).scalar_subquery(),
)
_INSERT = insert(jobs)
_twin = jobs.alias("twin")
_CLAIMABLE = (
    select(jobs.c.id)
    .where(*_waiting, jobs.c.lane == bindparam("for_lane"), jobs.c.not_before <= bindparam("now"))
    .where(or_(jobs.c.hardware.is_(None), jobs.c.hardware.in_(bindparam("models", expanding=True))))
    .where(jobs.c.rank < bindparam("above_rank"))
    .where(~exists().where(_twin.c.fingerprint == jobs.c.fingerprint, _twin.c.state == "running"))
    .order_by(jobs.c.rank, jobs.c.turn, jobs.c.id)
)
_CLAIM, _CLAIM_CHOSEN = (
    update(jobs)
    .where(jobs.c.id == found.limit(1).with_for_update(skip_locked=True).correlate(None).scalar_subquery())
    .returning(jobs)
    for found in (_CLAIMABLE, _CLAIMABLE.where(jobs.c.id == bindparam("chosen")))
)
_problem_id = select(attempts.c.problem_id).where(attempts.c.id == jobs.c.id).scalar_subquery().label("problem_id")
_PROBLEM_OF = select(attempts.c.problem_id).where(attempts.c.id == bindparam("job"))
_HEAD = _CLAIMABLE.add_columns(jobs.c.submitter, jobs.c.rank, jobs.c.turn, _problem_id).limit(1)
_SUBMITTERS_NEXT = (
    _CLAIMABLE.add_columns(_problem_id)
    .where(jobs.c.submitter == bindparam("who"), jobs.c.rank == bindparam("for_rank"))
    .where(jobs.c.turn >= bindparam("from_turn"))
    .limit(_LOOK_AHEAD)
)
_leased = (jobs.c.id == bindparam("job")) & (jobs.c.lease == bindparam("held"))
_UPDATE_LEASED = update(jobs).where(_leased)
_DELETE_LEASED = delete(jobs).where(_leased)


def enqueue(connection: Connection, kind: JobKind, new: Sequence[NewJob], who: str, pool: str) -> None:
    """Add jobs.

    A submitter's jobs get consecutive turns, starting from the front of the queue. Jobs go in order of turn, so a
    newcomer's alternate with those of someone who has queued thousands.
    """
    last_turns: dict[tuple[str, int], int] = {}
    rows: list[dict[str, Any]] = []
    for job_id, place, priority, fingerprint in new:
        line = (place.lane, -priority)
        if line not in last_turns:
            values = {"for_pool": pool, "for_lane": place.lane, "for_rank": -priority, "who": who}
            front, own = connection.execute(_TURNS, values).one()
            last_turns[line] = max((front or 1) - 1, own or 0)
        last_turns[line] += 1
        rows.append(
            {"id": job_id, "kind": kind, "state": "queued", "pool": pool, "submitter": who}
            | {"lane": place.lane, "hardware": place.hardware, "rank": -priority, "turn": last_turns[line]}
            | {"not_before": 0.0, "losses": 0, "retries": 0, "fingerprint": fingerprint}
        )
    connection.execute(_INSERT, rows)


def claim(
    connection: Connection,
    worker: str,
    pool: str,
    lane: str,
    models: Collection[str],
    above_priority: int = -1000,
    warm: Preference = NO_PREFERENCE,
) -> QueuedJob | None:
    """Lease the lane's next job that can run on one of these models of device. One whose twin runs waits for it.

    The submitter whose turn it is spends that turn on a `warm` problem, if it can. No other waits longer for that.
    """
    now = time.time()
    wanted = {"for_pool": pool, "for_lane": lane, "models": list(models), "now": now, "above_rank": -above_priority}
    lease = {"state": "running", "worker": worker, "lease": secrets.token_hex(8), "lease_until": now + LEASE_SECONDS}
    if warm.problems and (job := _claim_warm(connection, wanted, lease, warm)):
        return job
    row = connection.execute(_CLAIM, wanted | lease).first()
    return replace(_job(row), problem_id=connection.scalar(_PROBLEM_OF, {"job": row.id})) if row else None


def _claim_warm(
    connection: Connection, wanted: dict[str, Any], lease: dict[str, Any], warm: Preference
) -> QueuedJob | None:
    """None if the next job should go as it is."""
    head = connection.execute(_HEAD, wanted).first()
    if head is None or head.problem_id is None or head.problem_id in warm.problems:
        return None
    if (head.submitter, -head.rank) in warm.in_order:
        return None
    line = {"who": head.submitter, "for_rank": head.rank, "from_turn": head.turn}
    waiting = connection.execute(_SUBMITTERS_NEXT, wanted | line).all()
    chosen = next((each for problem_id in warm.problems for each in waiting if each.problem_id == problem_id), None)
    if chosen is None:
        return None
    if (row := connection.execute(_CLAIM_CHOSEN, wanted | lease | {"chosen": chosen.id}).first()) is None:
        return None
    # Those that it passed keep their order, and each moves back one turn. Locked ones are being claimed.
    passed = [each.id for each in waiting[: waiting.index(chosen)]]
    free = select(jobs.c.id).where(jobs.c.id.in_(passed), jobs.c.state == "queued").with_for_update(skip_locked=True)
    connection.execute(update(jobs).where(jobs.c.id.in_(free.correlate(None))).values(turn=jobs.c.turn + 1))
    return replace(_job(row), problem_id=chosen.problem_id, overtook=True)


def renew(connection: Connection, held: Collection[QueuedJob]) -> set[str]:
    """Extend these leases, and return those that still hold."""
    mine = jobs.c.id.in_([job.id for job in held]) & jobs.c.lease.in_([job.lease for job in held])
    renewal = update(jobs).where(mine).values(lease_until=time.time() + LEASE_SECONDS)
    return set(connection.scalars(renewal.returning(jobs.c.lease)))


def set_stage(connection: Connection, job: QueuedJob, stage: Stage) -> None:
    connection.execute(_UPDATE_LEASED, {"job": job.id, "held": job.lease, "stage": stage})


def complete(connection: Connection, job: QueuedJob) -> bool:
    """Remove the job, in the transaction that stores its result. False if the lease was lost: the result is late."""
    return connection.execute(_DELETE_LEASED, {"job": job.id, "held": job.lease}).rowcount == 1


def put_back(connection: Connection, job: QueuedJob, *, retry_in: float | None = None, lost: bool = False) -> None:
    """Give up the lease. The job keeps its turn."""
    counts = {"retries": job.retries + (retry_in is not None), "losses": job.losses + lost}
    values = _UNLEASED | counts | {"not_before": time.time() + (retry_in or 0)}
    connection.execute(_UPDATE_LEASED, {"job": job.id, "held": job.lease, **values})


def withdraw(connection: Connection, *conditions: ColumnElement[bool]) -> list[tuple[str, JobKind]]:
    """Remove jobs whoever holds them. The caller stores a result for each."""
    removal = delete(jobs).where(*conditions).returning(jobs.c.id, jobs.c.kind)
    return [(row.id, row.kind) for row in connection.execute(removal)]


def abandoned(connection: Connection, dead_workers: Collection[str]) -> list[QueuedJob]:
    silent = (jobs.c.lease_until < time.time()) | jobs.c.worker.in_(dead_workers)
    found = select(jobs).where(jobs.c.state == "running", silent).with_for_update(skip_locked=True)
    return [_job(row) for row in connection.execute(found)]


def share(connection: Connection, pools: Collection[str]) -> None:
    """Hand what is left in these pools to whoever serves next."""
    connection.execute(update(jobs).where(jobs.c.pool.in_(pools)).values(pool=SHARED_POOL))


def is_unowned(connection: Connection, job_id: str) -> bool:
    return connection.scalar(select(jobs.c.id).filter_by(id=job_id, pool=SHARED_POOL, state="queued")) is not None


def adopt(connection: Connection, job_id: str, pool: str) -> None:
    connection.execute(update(jobs).filter_by(id=job_id, pool=SHARED_POOL, state="queued").values(pool=pool))


def places_wanted(connection: Connection, pool: str) -> list[Place]:
    found = select(jobs.c.lane, jobs.c.hardware).where(jobs.c.pool == pool, jobs.c.state == "queued").distinct()
    return [Place(row.lane, row.hardware) for row in connection.execute(found)]


def size(connection: Connection) -> QueueState:
    counts = {row[0]: row[1] for row in connection.execute(select(jobs.c.state, func.count()).group_by("state"))}
    return QueueState(queued=counts.get("queued", 0), running=counts.get("running", 0))


def stages(connection: Connection) -> list[Any]:
    """How many jobs there are, as `jobs`, of each `kind`, `state`, `stage` and `lane`."""
    keys = (jobs.c.kind, jobs.c.state, jobs.c.stage, jobs.c.lane)
    return list(connection.execute(select(*keys, func.count().label("jobs")).group_by(*keys)))


def _job(row: Row[Any]) -> QueuedJob:
    place = Place(row.lane, row.hardware)
    return QueuedJob(
        row.id, row.kind, place, row.lease, row.losses, row.retries, -row.rank, row.fingerprint, row.submitter
    )
