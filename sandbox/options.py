"""What a user may ask of one attempt."""

from typing import Literal

from pydantic import Field

from kernelloop.settings import TIMEOUT_SECONDS

from ..problems.spec import ProblemSettings

Baseline = Literal["eager", "compile"]
Stage = Literal["build", "wait", "check", "time"]


class Options(ProblemSettings):
    """Safe to take from a request: it names no path and no command."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    timeout: float = Field(default=TIMEOUT_SECONDS, gt=0, le=3600)
    """Seconds that the candidate may run. Building and waiting for the device do not count."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """The `seed` of an earlier verdict, to replay it. Unset, inputs are new and secret."""
    baselines: tuple[Baseline, ...] = ("eager",)
    """Eager is always timed, whether listed or not."""
    build: Literal["fast", "stock"] = "fast"
    """`stock` builds with torch's own `load_inline`."""
    stop_after: Literal["build", "check"] | None = None
    """Stop early. After `build` the status is `built`; after `check` a correct verdict has no times."""
    require_custom_kernel: bool = False
    """A candidate that runs no kernel of its own is `invalid`."""
    sanitize: bool = False
    """Also run the candidate under compute-sanitizer."""
    counters: bool = False
    """Also read Nsight Compute's main counters. That takes about ten seconds."""

    def problem_settings(self) -> ProblemSettings:
        return ProblemSettings(**{name: getattr(self, name) for name in ProblemSettings.model_fields})
