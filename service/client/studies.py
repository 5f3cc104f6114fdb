"""The records of studies, over REST."""

import secrets

from ...optimizer.records import Study, StudyProgress, StudySettings
from .transport import Transport, segment


class RemoteStudies:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def create(self, workload: str, settings: StudySettings, *, hosted: bool = False) -> Study:
        """With `hosted`, a worker of the server's runs the workload."""
        body = settings.model_dump(exclude_unset=True) | {"workload": workload, "hosted": hosted}
        return self._http.post(Study, "/v1/workloads", body, key=secrets.token_hex(16))

    def get(self, study_id: str) -> Study:
        return self._http.get(Study, f"/v1/workloads/{segment(study_id)}")

    def save(self, study_id: str, progress: StudyProgress) -> Study:
        return self._http.post(Study, f"/v1/workloads/{segment(study_id)}/progress", progress.model_dump(mode="json"))

    def stop(self, study_id: str) -> Study:
        return self._http.post(Study, f"/v1/workloads/{segment(study_id)}/stop")
