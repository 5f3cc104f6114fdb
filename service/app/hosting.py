"""Runs whose loop goes on inside the server. They outlive it: the next server resumes them."""

import contextlib
import logging
import threading

from kernelloop.errors import Refused, Unavailable

from ...agent.settings import RunSettings
from ..ledger import RunLedger
from ..records.common import Caller
from ..records.runs import Run
from ..store import runs, tokens
from .core import Service, check_can_host
from .direct import DirectGateway

log = logging.getLogger(__name__)

MAX_HOSTED = 32
RUNS_TO_HOST = "runs-to-host"
"""Announced as a change when a study has handed a run over, so that it starts at once."""


class RunHost:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._live: set[str] = set()
        self._closed, self._woken = threading.Event(), threading.Event()
        threading.Thread(target=self._keep, name="run-host", daemon=True).start()

    def start(
        self, caller: Caller, problem: str, settings: RunSettings, hardware: str | None = None, key: str | None = None
    ) -> Run:
        """The model's endpoint and key come from the server's environment, and from nowhere else."""
        self._admit(caller, settings)
        run = DirectGateway(self._service, caller).runs.create(problem, settings, hardware, hosted=True, key=key)
        # An old key gives back an old run, which is done or in other hands.
        if run.hosted and run.state == "running" and run.proposals == 0:
            self._launch(run.id)
        return run

    def resume(self, caller: Caller, run_id: str) -> Run:
        """A run that is going, or has reached its end, is left as it is."""
        gateway = DirectGateway(self._service, caller)
        if not (run := gateway.runs.get(run_id)).can_resume:
            return run
        if run.asked_a_command:
            message = "This run asked a command, which is not stored. Give it to `kernelloop optimize --resume` again."
            raise Refused(message, "needs_command", 409)
        if run.study and (study := gateway.studies.get(run.study)).progress.has_work_left:
            raise Refused(f"This run is a part of study {study.id}, which takes it up.", "part_of_study", 409)
        self._admit(caller, run.settings)
        run = gateway.runs.reopen(run_id, run.settings, hosted=True)
        self._launch(run_id)
        return run

    def close(self) -> None:
        self._closed.set()
        self._woken.set()
        with contextlib.suppress(Unavailable), self._service.database.write() as connection:
            for run_id in list(self._live):
                runs.hand_over(connection, run_id)

    def _admit(self, caller: Caller, settings: RunSettings) -> None:
        check_can_host(caller, settings)
        if len(self._live) >= MAX_HOSTED:
            raise Refused(f"The server hosts at most {MAX_HOSTED} runs at once.", "too_many_runs", 429, 30)

    def _keep(self) -> None:
        with self._service.changes.listening(RUNS_TO_HOST, self._woken.set):
            while not self._closed.is_set():
                self._woken.clear()
                try:
                    self._take_over()
                except Unavailable as error:
                    log.warning("%s", error)
                self._woken.wait(runs.SILENT_SECONDS / 4)

    def _take_over(self) -> None:
        with self._service.database.write() as connection:
            for run_id in list(self._live):
                runs.touch(connection, run_id)
            orphans = runs.take_over_hosted(connection)
        for run_id in orphans:
            self._launch(run_id)

    def _launch(self, run_id: str) -> None:
        with self._lock:
            if run_id not in self._live:
                self._live.add(run_id)
                threading.Thread(target=self._drive, args=[run_id], name=f"run-{run_id}", daemon=True).start()

    def _drive(self, run_id: str) -> None:
        from ...agent.run.loop import run_loop

        try:
            with self._service.database.read() as connection:
                run = runs.get(connection, run_id)
                gateway = DirectGateway(self._service, tokens.named(connection, run.submitter))
            if not run.hosted:  # A client has reopened it meanwhile, with settings that were not admitted.
                return
            log.info("run=%s started", run_id)
            outcome = run_loop(RunLedger(gateway, run, gateway.problem(run.problem_id)))
            log.info("run=%s ending=%s", run_id, outcome.ending)
        except Exception:
            log.exception("run=%s was interrupted, and will be resumed", run_id)
        finally:
            self._live.discard(run_id)
