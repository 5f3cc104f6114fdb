"""Deleting problems, workloads and studies, with all that was made from them."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, select, update

from kernelloop.errors import NotFound, Refused

from ...optimizer.records import StudyProgress
from ..records.common import Caller
from ..records.problems import Deleted
from . import blobs, queue
from . import problems as reading
from .db import schema
from .db.schema import attempts, audits, jobs, problem_blobs, problem_contents, problem_owners, problems, runs, studies
from .runs import DELETED_STUDY, SILENT_SECONDS
from .upkeep import remove_attempts

_HAS_JOB = exists().where(jobs.c.id == studies.c.id).label("has_job")
_STUDIES = select(studies, problems.c.name.label("workload"), _HAS_JOB).join_from(studies, problems)


@dataclass(frozen=True)
class Deletion:
    """The ids of what is to go. A problem takes its attempts, runs and audits along."""

    problems: list[str]
    studies: list[str]


def of_problem(connection: Connection, reference: str, caller: Caller) -> Deletion:
    """A name means all of the caller's problems of that name, and an id or `name@version` one version."""
    rows = connection.execute(select(problems).filter_by(name=reference)).all()
    rows = rows or _version(connection, reference)
    owners = _owners(connection, [row.id for row in rows])
    ids = [row.id for row in rows if caller.may("admin") or (row.id, caller.name) in owners]
    if not ids:
        raise Refused("It takes a token with the role admin to delete another token's problem.", "forbidden", 403)
    going = connection.execute(_STUDIES.where(studies.c.problem_id.in_(ids))).all()
    return Deletion([*ids, *_targets(connection, going)], [study.id for study in going])


def of_study(connection: Connection, study_id: str) -> Deletion:
    """Its workload stays, and so does a target on which someone has started a run, or to which they sent a kernel."""
    targets = _targets(connection, connection.execute(_STUDIES.where(studies.c.id == study_id)).all())
    parent = attempts.alias()
    repeats_parent = exists().where(parent.c.id == attempts.c.parent, parent.c.digest == attempts.c.digest)
    by_hand = attempts.c.run.is_(None), attempts.c.verifies.is_(None), ~repeats_parent
    with_kernels = select(attempts.c.problem_id).where(attempts.c.problem_id.in_(targets), *by_hand)
    with_runs = select(runs.c.problem_id).where(runs.c.problem_id.in_(targets), runs.c.study.is_(None))
    worked_on = set(connection.scalars(with_kernels.union(with_runs)))
    return Deletion([each for each in targets if each not in worked_on], [study_id])


def check(connection: Connection, going: Deletion, caller: Caller) -> Deleted:
    """What would be deleted. Raises `Refused` if that is in use, or includes the work of others."""
    its_attempts, its_runs = attempts.c.problem_id.in_(going.problems), runs.c.problem_id.in_(going.problems)
    its_studies = studies.c.id.in_(going.studies)
    parts = ((attempts, its_attempts), (runs, its_runs), (studies, its_studies))
    if not caller.may("admin"):
        names = {owner for _, owner in _owners(connection, going.problems)}
        names |= {
            x for table, its in parts for x in connection.scalars(select(table.c.submitter).where(its).distinct())
        }
        if others := sorted(names - {caller.name, blobs.EVERYONE}):
            message = f"That would delete the work of {', '.join(others[:5])} too, which takes the role admin."
            raise Refused(message, "forbidden", 403)
    _refuse_if_going_on(connection, its_attempts, its_runs, its_studies)
    run_ids = connection.scalars(select(runs.c.id).where(its_runs)).all()
    for study in connection.execute(_STUDIES.where(~its_studies)) if run_ids else []:
        if any(run in study.progress for run in run_ids):
            raise Refused(
                f"The study {study.id} rests on a run of this problem. Delete the study first.", "in_use", 409
            )
    counts = [connection.scalar(select(func.count()).select_from(table).where(its)) or 0 for table, its in parts]
    return Deleted(problems=len(going.problems), attempts=counts[0], runs=counts[1], studies=counts[2])


def carry_out(connection: Connection, going: Deletion) -> None:
    """Files that nothing refers to any more are left for `blobs.collect`, which must follow the commit."""
    run_ids = select(runs.c.id).where(runs.c.problem_id.in_(going.problems))
    target = schema.idempotency_keys.c.target
    connection.execute(delete(schema.idempotency_keys).where(target.in_(run_ids) | target.in_(going.studies)))
    connection.execute(update(runs).where(runs.c.study.in_(going.studies)).values(study=DELETED_STUDY))
    connection.execute(delete(studies).where(studies.c.id.in_(going.studies)))
    remove_attempts(connection, attempts.c.problem_id.in_(going.problems))
    connection.execute(delete(runs).where(runs.c.problem_id.in_(going.problems)))
    _hand_on_or_remove_audits(connection, going.problems)
    removal = delete(problems).where(problems.c.id.in_(going.problems)).returning(problems.c.digest)
    for digest in set(connection.scalars(removal)):
        if not connection.scalar(select(exists().where(problems.c.digest == digest))):
            files = connection.scalars(delete(problem_blobs).filter_by(digest=digest).returning(problem_blobs.c.blob))
            blobs.release(connection, set(files))
            connection.execute(delete(schema.problem_sources).filter_by(digest=digest))
            connection.execute(delete(problem_contents).filter_by(digest=digest))
            connection.execute(delete(schema.boards).filter_by(problem_digest=digest))


def _version(connection: Connection, reference: str) -> Sequence[Row[Any]]:
    """With the copy that attempts got when they brought the same files along, unless another version has those too."""
    found = reading.find(connection, reference)
    if found.created_at is None:
        raise NotFound(f"{found.name} is built in, and nothing of it is stored here.", "unknown_problem")
    alike = connection.execute(select(problems).filter_by(name=found.name, digest=found.digest)).all()
    is_last = found.version is not None and all(row.version in (None, found.version) for row in alike)
    return [row for row in alike if is_last or row.id == found.id]


def _owners(connection: Connection, problem_ids: Collection[str]) -> set[tuple[str, str]]:
    rows = connection.execute(select(problem_owners).where(problem_owners.c.problem_id.in_(problem_ids)))
    return {(row.problem_id, row.owner) for row in rows}


def _targets(connection: Connection, going: Sequence[Row[Any]]) -> list[str]:
    """The problems that these studies recorded, less those that another study or another user has too.

    They are found by their names, `WORKLOAD/TARGET`, since a study that was cut short has not listed them all.
    """
    found: list[str] = []
    for prefix, submitter in {(f"{study.workload[:100]}/", study.submitter) for study in going}:
        others = connection.execute(_STUDIES.where(studies.c.id.not_in([study.id for study in going])))
        staying = [study for study in others if f"{study.workload[:100]}/" == prefix]
        if any(study.submitter == submitter and _may_be_running(study) for study in staying):
            raise Refused(f"Another study of {prefix[:-1]} is going on. Wait for it, or stop it.", "in_use", 409)
        recorded = select(problems.c.id).join(problem_contents).where(problem_contents.c.format == "captured")
        recorded = recorded.where(problems.c.version.is_(None), func.substr(problems.c.name, 1, len(prefix)) == prefix)
        for target in connection.scalars(recorded).all():
            ids = [target, *connection.scalars(select(runs.c.id).filter_by(problem_id=target))]
            is_needed = any(each in study.progress for study in staying for each in ids)
            if not is_needed and _owners(connection, [target]) == {(target, submitter)}:
                found.append(target)
    return found


def _may_be_running(study: Row[Any]) -> bool:
    if study.hosted:
        return study.has_job
    is_silent = study.seen_at < time.time() - SILENT_SECONDS
    return not is_silent and StudyProgress.model_validate_json(study.progress).outcome is None


def _refuse_if_going_on(
    connection: Connection,
    its_attempts: ColumnElement[bool],
    its_runs: ColumnElement[bool],
    its_studies: ColumnElement[bool],
) -> None:
    is_live = runs.c.finished_at.is_(None) & (runs.c.hosted | (runs.c.seen_at >= time.time() - SILENT_SECONDS))
    unfinished = {
        "study": next((x.id for x in connection.execute(_STUDIES.where(its_studies)) if _may_be_running(x)), None),
        "run": connection.scalar(select(runs.c.id).where(its_runs, is_live).limit(1)),
        "attempt": connection.scalar(select(attempts.c.id).where(its_attempts, attempts.c.status.is_(None)).limit(1)),
    }
    for kind, found in unfinished.items():
        if found:
            raise Refused(f"The {kind} {found} is still going on. Wait for it, or stop it.", "in_use", 409)


def _hand_on_or_remove_audits(connection: Connection, problem_ids: list[str]) -> None:
    """An audit serves every problem with the same contents."""
    heir = select(problems.c.id).where(problems.c.digest == audits.c.problem_digest, problems.c.id.not_in(problem_ids))
    theirs = audits.c.problem_id.in_(problem_ids)
    connection.execute(update(audits).where(theirs, heir.exists()).values(problem_id=heir.limit(1).scalar_subquery()))
    queue.withdraw(connection, jobs.c.id.in_(select(audits.c.id).where(theirs)))
    connection.execute(delete(audits).where(theirs))
