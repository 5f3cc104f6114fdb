"""What a study asks of the machine that runs its workload, whether that is this one or a node of a cluster."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from ...sandbox.devices.inventory import Device
from ..plans import Plan
from ..workload.messages import Agreement, CallCounts, Survey
from ..workload.report import WorkloadProfile
from .race import Race


class PlanProcess(Protocol):
    """The model with one plan applied. Only the bench that started it can run it."""

    startup_seconds: float

    def close(self) -> None: ...


P = TypeVar("P", bound=PlanProcess)


class Bench(Protocol[P]):
    """`WorkloadBench` describes each method. Every path is on the caller's machine."""

    device: Device
    folder: Path

    @property
    def survey(self) -> Survey: ...

    @property
    def room_for_compiling(self) -> int: ...

    @property
    def spare_copies(self) -> int: ...

    def take_survey(self) -> None: ...

    def profile(
        self, only: Sequence[str] = (), *, as_on_a_gpu: bool = False, is_outline: bool = False
    ) -> WorkloadProfile: ...

    def record(self, name: str, into: Path) -> str | None: ...

    def end_recording(self) -> None: ...

    def require_checkable(self) -> None: ...

    def accelerated(
        self,
        package: Path,
        plan: Plan | None = None,
        compile_cache: str | None = None,
        *,
        frozen_weights: bool,
        cancel: threading.Event | None = None,
    ) -> P: ...

    def check_cover(self, process: P, plan: Plan) -> Agreement: ...

    def compile_cover(self, process: P, plan: Plan, cancel: threading.Event) -> None: ...

    def compile_cache_of(self, process: P) -> str | None: ...

    def race(self, ours: P, others: Mapping[str, P]) -> Race: ...

    def counts(self, process: P) -> CallCounts: ...

    def peak_bytes(self, process: P) -> int: ...

    def shares(self, process: P, names: Sequence[str]) -> dict[str, float]: ...

    def close(self) -> None: ...
