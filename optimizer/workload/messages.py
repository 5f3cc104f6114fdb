"""What the host asks of a workload's process."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from ...sandbox.ipc.messages import Message


class Survey(BaseModel):
    """What a few plain runs show of a workload."""

    seconds: float = 0.0
    """Of one run."""
    entries: list[str] = []
    """The paths of the modules that `run` calls from outside the model."""
    restores_state: bool = False
    """A run changes what the next one gives, so the state is put back before each."""
    obstacle: str | None = None
    """Why a faster version could not be checked."""
    opened: list[str] = []
    """The files that it has read."""


class ToWorkload(Message):
    """From the host."""


class OpenWorkload(ToWorkload):
    file: Path
    copy_folder: Path
    """Holds its files too, for where its own folder cannot be listed."""
    device: Literal["cpu", "cuda"]
    survey: Survey | None = None
    """None for the process that is to make it."""
    package: Path | None = None
    """An export to accelerate the model with."""
    frozen_weights: bool = False
    compile_mode: str | None = None


class SurveyWorkload(ToWorkload):
    """Replies with a `Survey`."""


class ProfileWorkload(ToWorkload):
    """Replies with a `WorkloadProfile`, and leaves each target's problem in the scratch folder."""

    only: list[str] = []


class PrepareRun(ToWorkload):
    """All that comes before a run, and is not timed."""

    seed: int


class RunWorkload(ToWorkload):
    """It keeps a transcript."""


class SendTranscript(ToWorkload):
    """That of the last run comes back as a descriptor."""


class CheckTranscript(ToWorkload):
    """Another process's, for the seed of this one's last run. Replies with an `Agreement`."""

    thorough: bool = False
    """Run the truth even where the transcript is plainly near this process's own."""


class Agreement(BaseModel):
    fault: str | None = None
    cannot_tell: str | None = None
    """Why the check could not have failed. That is never a pass."""
    error: float = 0.0
    """The largest of any output, as a root mean square over that of the output."""
    bound: float = 0.0
    """The widest of any output."""

    @property
    def passes(self) -> bool:
        return self.fault is None and self.cannot_tell is None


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
