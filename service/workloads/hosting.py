"""Studies that go on in a thread: of the server, or of an MCP server."""

import threading
from collections.abc import Sequence

from kernelloop.errors import Refused

from ...agent.run.loop import check_can_run
from ...optimizer.records import Study, StudySettings
from ...optimizer.study import StudySite, carry_out
from ..app.core import require
from ..app.direct import DirectGateway
from ..gateway import Gateway
from .backend import GatewayBackend

MOST_HOSTED = 4


class StudyHost:
    def __init__(self, shared_models: Sequence[str] = ()) -> None:
        self.shared_models = shared_models
        self._lock = threading.Lock()
        self._live: dict[str, tuple[threading.Thread, threading.Event]] = {}

    def start(self, gateway: DirectGateway, workload: str, settings: StudySettings, key: str | None = None) -> Study:
        """For a request. The workload can read no folder of the server's, and only the shared models."""
        if settings.search.model is not None:
            require(gateway.caller, "admin", "spend the server's model key")
        check_can_run(settings.search)
        if sum(thread.is_alive() for thread, _ in list(self._live.values())) >= MOST_HOSTED:
            raise Refused(f"The server runs at most {MOST_HOSTED} workloads at once.", "too_many_runs", 429, 30)
        study = gateway.studies.create(workload, settings, hosted=True, key=key)
        # An old key gives back an old study.
        if study.state == "running" and study.progress.step == "starting":
            self.launch(gateway, study, StudySite(models=self.shared_models))
        return study

    def launch(self, gateway: Gateway, study: Study, site: StudySite) -> None:
        workload, stop = gateway.problem(study.problem_id), threading.Event()
        arguments = (GatewayBackend(gateway), study, workload, site, stop)
        with self._lock:
            if study.id not in self._live:
                thread = threading.Thread(target=carry_out, args=arguments, daemon=True)
                self._live[study.id] = (thread, stop)
                thread.start()

    def close(self) -> None:
        for thread, stop in list(self._live.values()):
            stop.set()
            thread.join(10)
