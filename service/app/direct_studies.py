"""The records of studies, straight from the database, with one caller's rights."""

import time
from typing import Any

from sqlalchemy import Connection, Row, insert, select, update

from kernelloop.errors import NotFound, Refused

from ...optimizer.records import Study, StudyProgress, StudySettings
from ..records.common import Caller, Page
from ..records.ids import new_id
from ..store import problems, runs
from ..store.db import schema
from .core import Service, require, require_use

_studies = schema.studies
_ALL = select(_studies, schema.problems.c.name.label("workload")).join_from(_studies, schema.problems)


class DirectStudies:
    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._database, self._caller = service, service.database, caller

    def create(self, workload: str, settings: StudySettings, *, hosted: bool = False, key: str | None = None) -> Study:
        """Only records it. `StudyHost.start` is what makes a hosted one go."""
        require(self._caller, "submit", "run a workload")

        def act(connection: Connection) -> str:
            if (found := problems.find(connection, workload)).format != "workload":
                raise Refused(
                    f"{found.name} is no workload: it does not define get_model() and run(model).", "not_workload"
                )
            require_use(connection, self._caller, found)
            row = {"id": new_id(), "problem_id": found.id, "submitter": self._caller.name, "hosted": hosted}
            row |= {"stop_requested": False, "created_at": time.time(), "seen_at": time.time()}
            texts = {"settings": settings.model_dump_json(), "progress": StudyProgress().model_dump_json()}
            connection.execute(insert(_studies), row | texts)
            return row["id"]

        return self.get(self._service.once(self._caller, key, [workload, settings, hosted], act))

    def get(self, study_id: str) -> Study:
        with self._database.read() as connection:
            row = connection.execute(_ALL.where(_studies.c.id == study_id)).first()
        if row is None:
            raise NotFound(f"There is no study {study_id!r}.", "unknown_study")
        return _study(row)

    def page(self, cursor: str | None = None, limit: int = 50, *, workload: str | None = None) -> Page[Study]:
        query = _ALL.where(_studies.c.id < cursor) if cursor else _ALL
        query = query.where(schema.problems.c.name == workload) if workload else query
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(_studies.c.id.desc()).limit(limit + 1)).all()
        return Page[Study](items=[*map(_study, rows[:limit])], next=rows[limit - 1].id if rows[limit:] else None)

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        """Also shows that it is alive."""
        return self._change(study_id, progress=progress.model_dump_json(), seen_at=time.time())

    def stop(self, study_id: str) -> Study:
        return self._change(study_id, stop_requested=True)

    def _change(self, study_id: str, **values: object) -> Study:
        require(self._caller, "admin", "change another token's study", unless_by=self.get(study_id).submitter)
        with self._database.write() as connection:
            connection.execute(update(_studies).where(_studies.c.id == study_id).values(values))
        self._service.changes.announce(study_id)
        return self.get(study_id)


def _study(row: Row[Any]) -> Study:
    progress = StudyProgress.model_validate_json(row.progress)
    state = "interrupted" if runs.is_silent(row) else "stopping" if row.stop_requested else "running"
    parsed = {"settings": StudySettings.model_validate_json(row.settings), "progress": progress}
    return Study.model_validate(row._asdict() | parsed | {"state": "done" if progress.outcome else state})
