"""A study's bench on a Ray node. Its processes stay here, and the worker that drives the study holds tickets."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelloop.folders import write_folder

from ...optimizer.bench.bench import WorkloadBench
from ...optimizer.bench.process import WorkloadProcess
from ...optimizer.plans import Plan
from ...optimizer.workload.report import WorkloadProfile
from ...problems.blobs import CHUNK_BYTES

_PIECE_BYTES = 16 * CHUNK_BYTES


@dataclass(frozen=True)
class ProcessTicket:
    id: str
    startup_seconds: float


class NodeBench:
    """`ask` calls a method of its own, or else the bench's of that name, with processes in place of tickets."""

    def __init__(self, open_bench: Callable[[threading.Event, Callable[[], None]], WorkloadBench]) -> None:
        self._cancel, self._waited = threading.Event(), threading.Event()
        self._bench = open_bench(self._cancel, self._waited.set)
        self._processes: dict[str, WorkloadProcess] = {}
        self._starts: dict[str, threading.Event] = {}

    def ask(self, name: str, *arguments: Any) -> Any:
        found = getattr(self if hasattr(NodeBench, name) else self._bench, name)
        return found(*map(self._resolved, arguments)) if callable(found) else found

    def has_waited(self) -> bool:
        """For its device, since this was last asked."""
        waited = self._waited.is_set()
        self._waited.clear()
        return waited

    def interrupt(self, start_id: str | None) -> None:
        """One plan's start or compiling, which this may overtake, or else the whole bench."""
        (self._starts.setdefault(start_id, threading.Event()) if start_id else self._cancel).set()

    def profile(self, only: list[str], as_on_a_gpu: bool, is_outline: bool) -> WorkloadProfile:
        return self._bench.profile(only, as_on_a_gpu=as_on_a_gpu, is_outline=is_outline)

    def record(self, name: str) -> tuple[str | None, list[str]]:
        """Also returns the paths of the target's files, for `take_piece`."""
        failure = self._bench.record(name, self._targets)
        return failure, [str(x.relative_to(self._targets)) for x in self._targets.rglob("*") if x.is_file()]

    def take_piece(self, path: str, offset: int) -> bytes:
        """Empty at the end of the file, which is then deleted."""
        with (self._targets / path).open("rb") as file:
            file.seek(offset)
            piece = file.read(_PIECE_BYTES)
        if not piece:
            (self._targets / path).unlink()
        return piece

    def start(
        self, start_id: str, files: dict[str, bytes], plan: Plan | None, cache: str | None, frozen_weights: bool
    ) -> ProcessTicket:
        package = self._bench.folder / f"package-{secrets.token_hex(4)}" / "accelerated"
        write_folder(files, package)
        cancel = self._starts.setdefault(start_id, threading.Event())
        process = self._bench.accelerated(package, plan, cache, frozen_weights=frozen_weights, cancel=cancel)
        self._processes[start_id] = process
        return ProcessTicket(start_id, process.startup_seconds)

    def compile_cover(self, start_id: str, process: WorkloadProcess, plan: Plan) -> None:
        self._bench.compile_cover(process, plan, self._starts.setdefault(start_id, threading.Event()))

    def end_process(self, process: WorkloadProcess) -> None:
        process.close()

    @property
    def _targets(self) -> Path:
        return self._bench.folder / "targets"

    def _resolved(self, argument: Any) -> Any:
        if isinstance(argument, dict):
            return {name: self._resolved(each) for name, each in argument.items()}
        return self._processes[argument.id] if isinstance(argument, ProcessTicket) else argument
