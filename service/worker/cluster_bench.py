"""A study's bench on a Ray node, as the worker that drives the study sees it. Files travel with the calls."""

import contextlib
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from kernelloop.errors import InfraError
from kernelloop.folders import files_under

from ...optimizer.bench.race import Race
from ...optimizer.plans import Plan
from ...optimizer.workload.messages import Agreement, CallCounts, Survey
from ...optimizer.workload.report import WorkloadProfile
from ...sandbox.devices.inventory import Device
from .node_benches import ProcessTicket

_POLL_SECONDS = 0.5


@dataclass
class RemoteProcess:
    ticket: ProcessTicket
    startup_seconds: float
    end: Callable[[], object]

    def close(self) -> None:
        with contextlib.suppress(InfraError):  # It went with its node.
            self.end()


class RemoteBench:
    def __init__(
        self, actor: Any, bench_id: str, study_id: str, stop: threading.Event, on_wait: Callable[[], None]
    ) -> None:
        """The `actor` has opened the bench."""
        self._actor, self._id, self._stop, self._on_wait = actor, bench_id, stop, on_wait
        self.device: Device = self._ask("device")
        self._survey: Any = None
        self.closing = contextlib.ExitStack()
        self.folder = Path(self.closing.enter_context(_folder_for(study_id))).resolve()

    @property
    def survey(self) -> Survey:
        self._survey = self._survey or self._ask("survey")
        return self._survey

    @property
    def room_for_compiling(self) -> int:
        return self._ask("room_for_compiling")

    @property
    def spare_copies(self) -> int:
        return self._ask("spare_copies")

    def take_survey(self) -> None:
        self._ask("take_survey")

    def profile(
        self, only: Sequence[str] = (), *, as_on_a_gpu: bool = False, is_outline: bool = False
    ) -> WorkloadProfile:
        return self._ask("profile", [*only], as_on_a_gpu, is_outline)

    def record(self, name: str, into: Path) -> str | None:
        failure, paths = self._ask("record", name)
        for path in paths:
            (into / path).parent.mkdir(parents=True, exist_ok=True)
            with (into / path).open("wb") as file:
                while piece := self._ask("take_piece", path, file.tell()):
                    file.write(piece)
        return failure

    def end_recording(self) -> None:
        self._ask("end_recording")

    def require_checkable(self) -> None:
        self._ask("require_checkable")

    def accelerated(
        self,
        package: Path,
        plan: Plan | None = None,
        compile_cache: str | None = None,
        *,
        frozen_weights: bool,
        cancel: threading.Event | None = None,
    ) -> RemoteProcess:
        start_id, files = secrets.token_hex(8), files_under(package)
        pending = self._send("start", start_id, files, plan, compile_cache, frozen_weights)
        ticket: ProcessTicket = self._await(pending, cancel or self._stop, start_id)
        return RemoteProcess(ticket, ticket.startup_seconds, lambda: _result(self._send("end_process", ticket)))

    def check_cover(self, process: RemoteProcess, plan: Plan) -> Agreement:
        return self._ask("check_cover", process.ticket, plan)

    def compile_cover(self, process: RemoteProcess, plan: Plan, cancel: threading.Event) -> None:
        start_id = secrets.token_hex(8)
        self._await(self._send("compile_cover", start_id, process.ticket, plan), cancel, start_id)

    def compile_cache_of(self, process: RemoteProcess) -> str | None:
        return self._ask("compile_cache_of", process.ticket)

    def race(self, ours: RemoteProcess, others: Mapping[str, RemoteProcess]) -> Race:
        return self._ask("race", ours.ticket, {name: each.ticket for name, each in others.items()})

    def counts(self, process: RemoteProcess) -> CallCounts:
        return self._ask("counts", process.ticket)

    def peak_bytes(self, process: RemoteProcess) -> int:
        return self._ask("peak_bytes", process.ticket)

    def shares(self, process: RemoteProcess, names: Sequence[str]) -> dict[str, float]:
        return self._ask("shares", process.ticket, [*names])

    def close(self) -> None:
        with self.closing, contextlib.suppress(InfraError):
            _result(self._actor.close_bench.remote(self._id))

    def _send(self, name: str, *arguments: Any) -> Any:
        return self._actor.ask_bench.remote(self._id, name, *arguments)

    def _ask(self, name: str, *arguments: Any) -> Any:
        return self._await(self._send(name, *arguments), self._stop)

    def _await(self, pending: Any, cancel: threading.Event, start_id: str | None = None) -> Any:
        """A call that is cancelled is still waited for, so that nothing is left running on the node."""
        while not ray.wait([pending], timeout=_POLL_SECONDS)[0]:
            if cancel.is_set():
                self._send("interrupt", start_id)
            elif start_id is None and _result(self._send("has_waited")):
                self._on_wait()
        return _result(pending)


def _folder_for(study_id: str) -> tempfile.TemporaryDirectory[str]:
    """It takes the place of any that a killed worker has left, with recorded weights in it."""
    prefix = f"kernelloop-{study_id}-"
    for left in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        shutil.rmtree(left, ignore_errors=True)
    return tempfile.TemporaryDirectory(prefix=prefix)


def _result(pending: Any) -> Any:
    try:
        return ray.get(pending)
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise InfraError(f"The study's node was lost ({type(error).__name__}).", "node_lost") from error
