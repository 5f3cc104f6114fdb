"""Studies. A hosted one has a job in the queue until it ends, and only that job's holder may store its progress."""

import time
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from kernelloop.errors import NotFound

from ...agent.ledger import Outcome
from ...optimizer.records import PlanTrial, Study, StudyProgress, StudySettings
from ..records.common import Page
from ..records.ids import new_id
from .db.schema import jobs, plan_trials, problems, runs, studies
from .queue import STUDY_POOL
from .runs import is_silent

_JOB = (jobs.c.state.label("job_state"), jobs.c.lane, jobs.c.hardware, jobs.c.losses, jobs.c.retries)
_STUDIES = (
    select(studies, problems.c.name.label("workload"), *_JOB)
    .join_from(studies, problems)
    .outerjoin(jobs, jobs.c.id == studies.c.id)
)


def add(connection: Connection, problem_id: str, settings: StudySettings, who: str, *, hosted: bool) -> str:
    study_id, now = new_id(), time.time()
    row = {"id": study_id, "problem_id": problem_id, "submitter": who, "hosted": hosted}
    texts = {"settings": settings.model_dump_json(), "progress": StudyProgress().model_dump_json()}
    connection.execute(insert(studies), row | texts | {"stop_requested": False, "created_at": now, "seen_at": now})
    return study_id


def get(connection: Connection, study_id: str, *, lock: bool = False) -> Study:
    if lock:
        connection.execute(select(studies.c.id).filter_by(id=study_id).with_for_update())
    row = connection.execute(_STUDIES.where(studies.c.id == study_id)).first()
    if row is None:
        raise NotFound(f"There is no study {study_id!r}.", "unknown_study")
    return _study(connection, row)


def page(connection: Connection, cursor: str | None, limit: int, workload: str | None) -> Page[Study]:
    query = _STUDIES.where(studies.c.id < cursor) if cursor else _STUDIES
    query = query.where(problems.c.name == workload) if workload else query
    rows = connection.execute(query.order_by(studies.c.id.desc()).limit(limit + 1)).all()
    items = [_study(connection, row) for row in rows[:limit]]
    return Page[Study](items=items, next=items[-1].id if rows[limit:] else None)


def latest_optimization(connection: Connection, workload_digest: str, who: str) -> str | None:
    own = select(studies.c.id, studies.c.settings).join(problems).where(problems.c.digest == workload_digest)
    rows = connection.execute(own.where(studies.c.submitter == who).order_by(studies.c.id.desc())).all()
    return next((row.id for row in rows if StudySettings.model_validate_json(row.settings).optimize), None)


def save(connection: Connection, study_id: str, progress: StudyProgress) -> None:
    """Also shows that it is alive. Its end is that of its runs."""
    _change(connection, study_id, progress=progress.model_dump_json(exclude={"trials"}), seen_at=time.time())
    _save_trials(connection, study_id, progress.trials)
    if progress.run:
        submitter = select(studies.c.submitter).filter_by(id=study_id).scalar_subquery()
        its_own = (runs.c.id == progress.run, runs.c.study.is_(None), runs.c.submitter == submitter)
        connection.execute(update(runs).where(*its_own).values(study=study_id))
    if progress.outcome:
        _set_runs_stopping(connection, study_id, is_stopping=True)


def end(connection: Connection, study_id: str, outcome: Outcome) -> None:
    """For a study that nobody is carrying out. The caller has removed its job."""
    save(connection, study_id, get(connection, study_id).progress.ended(outcome))


def request_stop(connection: Connection, study_id: str) -> None:
    """Its run may be going on while the study itself waits for a worker."""
    _change(connection, study_id, stop_requested=True)
    _set_runs_stopping(connection, study_id, is_stopping=True)


def reopen(connection: Connection, study: Study, settings: StudySettings, *, hosted: bool) -> None:
    progress = study.progress.resumed(has_new_settings=settings != study.settings)
    _change(connection, study.id, settings=settings.model_dump_json(), stop_requested=False, hosted=hosted)
    _set_runs_stopping(connection, study.id, is_stopping=False)
    save(connection, study.id, progress)


def _change(connection: Connection, study_id: str, **values: object) -> None:
    connection.execute(update(studies).where(studies.c.id == study_id).values(values))


def _stored_trials(connection: Connection, study_id: str) -> list[str]:
    return [*connection.scalars(select(plan_trials.c.trial).filter_by(study=study_id).order_by(plan_trials.c.position))]


def _save_trials(connection: Connection, study_id: str, trials: list[PlanTrial]) -> None:
    """Most saves only show that the study is alive, and write no trial."""
    texts = [trial.model_dump_json() for trial in trials]
    if texts != _stored_trials(connection, study_id):
        connection.execute(delete(plan_trials).filter_by(study=study_id))
        for position, text in enumerate(texts):
            connection.execute(insert(plan_trials), {"study": study_id, "position": position, "trial": text})


def _set_runs_stopping(connection: Connection, study_id: str, *, is_stopping: bool) -> None:
    unfinished = update(runs).where(runs.c.finished_at.is_(None), runs.c.study == study_id)
    connection.execute(unfinished.values(stop_requested=is_stopping))


def _study(connection: Connection, row: Row[Any]) -> Study:
    trials = [*map(PlanTrial.model_validate_json, _stored_trials(connection, row.id))]
    progress = StudyProgress.model_validate_json(row.progress).model_copy(update={"trials": trials})
    is_abandoned = row.job_state is None and (row.hosted or is_silent(row))
    state = "interrupted" if is_abandoned else "stopping" if row.stop_requested else "running"
    if is_abandoned:
        progress = progress.without_compiling("The study was interrupted first.")
    parsed = {"settings": StudySettings.model_validate_json(row.settings), "progress": progress}
    standing = {"state": "done" if progress.outcome else state, "waits_for": _waits_for(connection, row)}
    return Study.model_validate(row._asdict() | parsed | standing)


def _waits_for(connection: Connection, row: Row[Any]) -> str | None:
    if row.job_state != "queued":
        return None
    alike = select(func.count()).where(jobs.c.pool == STUDY_POOL, jobs.c.lane == row.lane, jobs.c.id != row.id)
    running = connection.scalar(alike.where(jobs.c.state == "running")) or 0
    waiting = connection.scalar(alike.where(jobs.c.state == "queued", jobs.c.id < row.id)) or 0
    cause = ", since its last one was lost" if row.losses else ", to try again after a fault" if row.retries else ""
    others = f". Other studies: {running} running, {waiting} waiting for longer" if running or waiting else ""
    return f"a worker with {'a GPU' if row.lane == 'cuda' else 'a CPU'} ({row.hardware}){cause}{others}"
