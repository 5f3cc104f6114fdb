"""What the host asks of a workload's process."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ...sandbox.ipc.messages import Message


class EntryPoint(BaseModel):
    """A module that the workload calls from outside the model. It goes into the manifest as an `EntryManifest`."""

    path: str
    class_name: str
    modules: list[dict[str, Any]]
    written: list[str] = []
    forms: list[dict[str, str]]
    warm_up: list[dict[str, Any]]
    loss_head: dict[str, str] | None = None
    generate_loop: str | None = None


class DecodingStyle(BaseModel):
    """How a workload decodes with a transformers model."""

    path: str
    settings: dict[str, bool | int | float]
    cache_name: str | None = None
    """The keyword of the cache in its own loop. None if it calls `generate`."""
    tensors: list[str] = []
    """The keywords of the tensors that its loop passes."""


class PromptSize(BaseModel):
    batch: int
    length: int
    is_padded: bool


class Cover(BaseModel):
    """Calls that are checked, and never timed."""

    has_own: bool = False
    """The workload's `cover(model)`."""
    decoding: DecodingStyle | None = None
    prompts: list[PromptSize] = []
    trains: bool = False
    """The workload's `run`, from weights that were moved, with every gradient and update in the transcript."""
    as_trainer: str | None = None
    """The path of the model that `run` then calls as transformers' `Trainer` does."""

    @property
    def is_empty(self) -> bool:
        return not (self.has_own or self.prompts or self.trains)


class Survey(BaseModel):
    """What a few plain runs show of a workload."""

    seconds: float = 0.0
    """Of one run."""
    calls: int = 0
    """Of the entries, in one run."""
    entries: list[EntryPoint] = []
    trains: bool = False
    has_steps: bool = False
    """It decodes with a growing cache."""
    fixed_cache_fault: str | None = None
    """How the plain model's steps go wrong on a fixed cache."""
    has_calls_without_cache: bool = False
    has_images: bool = False
    """Its convolutions get their channels first, though its callers would not notice another order."""
    cover: Cover = Cover()
    short_cover: Cover = Cover()
    """It brings every form of call, with as few sizes as can be, since a compiled plan compiles again for new ones."""
    memory_bytes: int = 0
    """About what one process with the model takes on the device."""
    checking_bytes: int = 0
    """The same for the one that checks the others."""
    restores_state: bool = False
    """A run changes what the next one gives, so the state is put back before each."""
    obstacle: str | None = None
    """Why a faster version could not be checked."""
    opened: list[str] = []
    """The files that it has read."""


class ToWorkload(Message):
    """From the host."""


class OpenWorkload(ToWorkload):
    """Replies with the seconds that `build` and `accelerate` took."""

    file: Path
    copy_folder: Path
    """Holds its files too, for where its own folder cannot be listed."""
    device: Literal["cpu", "cuda"]
    survey: Survey | None = None
    """None for the process that is to make it."""
    package: Path | None = None
    """An export to accelerate the model with."""
    frozen_weights: bool = False
    backward: bool = False
    """`run` is called with gradients on."""


class SurveyWorkload(ToWorkload):
    """Replies with a `Survey`."""


class CountWork(ToWorkload):
    """Counts the operators, bytes and arithmetic of a run."""


class TimeWorkload(ToWorkload):
    """After `CountWork`. Takes the times that a profile needs."""


class ProfileWorkload(ToWorkload):
    """After `TimeWorkload`. Replies with a `WorkloadProfile`."""

    only: list[str] = []
    as_on_a_gpu: bool = False
    """Record each call also as a GPU's plans make it: with a fixed cache, and with channels last."""
    is_outline: bool = False
    """Leave out what takes long: no call is kept, and no operator is sought."""


class RecordTarget(ToWorkload):
    """After `ProfileWorkload`. Leaves its problem in the scratch folder, or replies with why it cannot."""

    name: str


class PrepareRun(ToWorkload):
    """All that comes before a run, and is not timed."""

    seed: int
    cover: Cover | None = None
    """To be made in place of the workload's `run`."""


class RunWorkload(ToWorkload):
    """It keeps a transcript."""


class SendTranscript(ToWorkload):
    """That of the last run comes back as a descriptor."""


class SendCompileCache(ToWorkload):
    """What torch.compile has made comes back as a descriptor."""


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


class MeasureMemory(ToWorkload):
    """Replies with the bytes at the peak of one run."""


class CountCalls(ToWorkload):
    """Replies with a `CallCounts`."""


class Served(BaseModel):
    kernel_calls: int
    reference_calls: dict[str, int]


class CallCounts(BaseModel):
    targets: dict[str, Served]
    whole: Served
    graph_replays: int = 0


class TimeTargets(ToWorkload):
    """Replies with the share of each of these."""

    names: list[str]
