"""What a worker needs of the devices behind it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ...problems.spec import Problem
from ...sandbox.options import Options, Stage
from ...sandbox.verdict import ProblemReport, Verdict
from ..records.common import DeviceState
from ..records.placement import Place

if TYPE_CHECKING:
    from ...optimizer.bench.protocol import Bench


@dataclass(frozen=True)
class Assignment:
    """A job with all that it takes to do it. Whoever does it needs no database."""

    id: str
    problem: Problem
    options: Options
    place: Place


class DeviceLost(Exception):
    """The device or its machine failed, so whatever came of the job says nothing. It is run again elsewhere."""


class DevicePool(Protocol):
    shares_fate: bool
    """Whether jobs run on the worker's machine, where one of them could take the worker and the others down."""

    def devices(self) -> list[DeviceState]:
        """Returns at once."""
        ...

    def slots(self, devices: Sequence[DeviceState]) -> int:
        """How many jobs it takes to keep these devices, all of one kind, busy."""
        ...

    def evaluate(
        self, assignment: Assignment, source: str, cancel: threading.Event, on_stage: Callable[[Stage], None]
    ) -> Verdict: ...

    def describe(self, assignment: Assignment) -> ProblemReport: ...

    def open_bench(
        self, assignment: Assignment, models: Sequence[str], stop: threading.Event, on_wait: Callable[[], None]
    ) -> "Bench[Any]":
        """For a study, on one device until it is closed. The workload can read only its own files and `models`."""
        ...

    def close(self) -> None: ...
