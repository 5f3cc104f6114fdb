"""The records of studies, straight from the database, with one caller's rights."""

from sqlalchemy import Connection

from kernelloop.errors import NotFound, Refused

from ...agent.ledger import Outcome
from ...optimizer.records import Study, StudyProgress, StudySettings
from ..records.common import Caller, Page
from ..records.placement import Place, find_place
from ..records.problems import ProblemSummary
from ..store import problems, queue, runs, studies
from ..store.db.schema import jobs
from .core import Service, check_can_host, require, require_use

_STOPPED_IN_QUEUE = Outcome(ending="stopped", message="It was stopped while it waited for a worker.")


class DirectStudies:
    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._database, self._caller = service, service.database, caller

    def create(self, workload: str, settings: StudySettings, *, hosted: bool = False, key: str | None = None) -> Study:
        """A hosted one is queued for a worker. Any other is only recorded, for the caller to carry out."""
        require(self._caller, "submit", "run a workload")
        with self._database.read() as connection:
            found = problems.find(connection, workload)
        if found.format != "workload":
            message = f"{found.name} is no workload: it does not define get_model() and run(model)."
            raise Refused(message, "not_workload")
        if settings.resume:
            return self._reopen(self._latest(found), settings, hosted=hosted, key=key)
        place = self._admit(settings) if hosted else None

        def act(connection: Connection) -> str:
            require_use(connection, self._caller, stored := problems.find_stored(connection, found.id))
            study_id = studies.add(connection, stored.id, settings, self._caller.name, hosted=hosted)
            if place:
                self._service.enqueue_study(connection, study_id, place, self._caller.name)
            return study_id

        return self.get(self._service.once(self._caller, key, [workload, settings, hosted], act))

    def resume(self, study_id: str) -> Study:
        """Queue it again, with its own settings. One that is going, or has nothing left to do, is left as it is."""
        study = self._own(study_id)
        return self._reopen(study, StudySettings(), hosted=True) if study.can_resume else study

    def get(self, study_id: str) -> Study:
        with self._database.read() as connection:
            return studies.get(connection, study_id)

    def page(self, cursor: str | None = None, limit: int = 50, *, workload: str | None = None) -> Page[Study]:
        with self._database.read() as connection:
            return studies.page(connection, cursor, limit, workload)

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        """For one that the caller carries out. It also shows that the study is alive."""
        self._own(study_id)
        with self._database.write() as connection:
            if studies.get(connection, study_id, lock=True).hosted:
                raise Refused(f"Study {study_id} is carried out by the server.", "study_is_hosted", 409)
            studies.save(connection, study_id, progress)
        self._service.changes.announce(study_id)
        return self.get(study_id)

    def stop(self, study_id: str) -> Study:
        self._own(study_id)
        with self._database.write() as connection:
            was_queued = queue.withdraw(connection, jobs.c.id == study_id, jobs.c.state == "queued")
            studies.request_stop(connection, study_id)
            if was_queued:
                studies.end(connection, study_id, _STOPPED_IN_QUEUE)
        self._service.changes.announce(study_id)
        return self.get(study_id)

    def asked_a_command(self, study: Study) -> bool:
        """Which one is never stored, so only its user can take the study up again."""
        with self._database.read() as connection:
            return any(run.asked_a_command for run in runs.of_study(connection, study.id))

    def _own(self, study_id: str) -> Study:
        study = self.get(study_id)
        require(self._caller, "admin", "change another token's study", unless_by=study.submitter)
        return study

    def _latest(self, workload: ProblemSummary) -> Study:
        with self._database.read() as connection:
            study_id = studies.latest_optimization(connection, workload.digest, self._caller.name)
        if study_id is None:
            message = f"There is no study of {workload.name} to resume. Has the workload changed since?"
            raise NotFound(message, "unknown_study")
        return self.get(study_id)

    def _reopen(self, study: Study, given: StudySettings, *, hosted: bool, key: str | None = None) -> Study:
        settings, profile = study.settings.amended_by(given), study.progress.profile
        if hosted and self.asked_a_command(study):
            message = "This study asked a command, which is not stored. Resume it where it was started."
            raise Refused(message, "needs_command", 409)
        # Its earlier times are worth nothing on other hardware.
        hardware = profile.environment.hardware if profile and profile.environment else None
        place = self._admit(settings, hardware) if hosted else None

        def act(connection: Connection) -> str:
            current = studies.get(connection, study.id, lock=True)
            if current.state in ("running", "stopping"):
                advice = "" if current.hosted else f", or wait {runs.SILENT_SECONDS:.0f} s if its command was killed"
                raise Refused(f"Study {study.id} is still going on. Stop it first{advice}.", "study_is_live", 409)
            studies.reopen(connection, current, settings, hosted=hosted)
            if place:
                self._service.enqueue_study(connection, study.id, place, study.submitter)
            return study.id

        self._service.once(self._caller, key, [study.id, given, hosted], act)
        self._service.changes.announce(study.id)
        return self.get(study.id)

    def _admit(self, settings: StudySettings, hardware: str | None = None) -> Place:
        """One model of device is chosen now, so that a study which moves to another worker keeps its times."""
        check_can_host(self._caller, settings.search)
        return find_place(self._service.worker.devices(), settings.search.options.device, hardware, pin=True)
