"""What the host asks of a workload's process."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ..ipc.messages import Message


class ToWorkload(Message):
    """From the host."""


class OpenWorkload(ToWorkload):
    file: Path
    copy_folder: Path
    """Holds its files too, for where its own folder cannot be listed."""
    device: Literal["cpu", "cuda"]
    package: Path | None = None
    """An export to accelerate the model with."""
    frozen_weights: bool = False
    compile_mode: str | None = None


class ProfileWorkload(ToWorkload):
    """Replies with a `WorkloadProfile`, and leaves each target's problem in the scratch folder."""

    only: list[str] = []


class RunWorkload(ToWorkload):
    seed: int


class SendOutputs(ToWorkload):
    """Those of the last run come back as a descriptor."""


class CompareOutputs(ToWorkload):
    """With those of the reference's last run. Replies with an `Agreement`."""


class Agreement(BaseModel):
    fault: str | None = None
    error: float = 0.0
    """As a root mean square over that of the output, for the output that came nearest to its bound."""
    bound: float = 0.0


class CountCalls(ToWorkload):
    """Replies with a `CallCounts`."""


class Served(BaseModel):
    kernel_calls: int
    reference_calls: dict[str, int]


class CallCounts(BaseModel):
    targets: dict[str, Served]
    graph_replays: int = 0


class TimeTargets(ToWorkload):
    """Replies with the share of each of these."""

    names: list[str]
