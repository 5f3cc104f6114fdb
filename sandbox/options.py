"""What a user may ask of one attempt."""

from typing import Literal

from pydantic import Field, field_validator

from ..problems.formats.table import format_of
from ..problems.spec import Problem, ProblemSettings
from .devices.targets import find_target

Baseline = Literal["eager", "compile"]
Rank = Literal["call", "device"]
GuardedRisk = Literal["default_stream", "folds_weights", "fragile_backward", "not_probed"]
"""An export keeps such a kernel from the calls that it could get wrong."""
Risk = Literal[GuardedRisk, "ignores_weights", "narrow_domain", "loose_bound", "weak_problem"]
"""The warnings that limit where a correct kernel may be used."""
Stage = Literal["build", "wait", "check", "time"]
_LONGEST_TIMEOUT = 3600


class Options(ProblemSettings):
    """How one attempt is judged. Safe to take from a request: it names no path and no command."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d{1,3})?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    target_gpu: str | None = Field(default=None, max_length=100)
    """Such as `H100` or `sm_90`. On the CPU, CUDA and Triton are compiled for it, and not run. A GPU ignores it."""
    timeout: float = Field(default=180.0, gt=0, le=_LONGEST_TIMEOUT)
    """Seconds that the candidate may run. Building and waiting for the device do not count.

    Left out, it is the problem's own limit, where it states one.
    """
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """The `seed` of an earlier verdict, to replay it. Unset, inputs are new and secret."""
    baselines: tuple[Baseline, ...] = ("eager",)
    """Eager is always timed, whether listed or not."""
    rank: Rank = "call"
    """What a loop goes by: the time of a call, with that on the device for a tie, or the time on the device."""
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
    counters_above: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    """Also read them, where the machine allows, for kernels of its own whose speed-up is clearly above this."""
    refuse_warnings: tuple[Risk, ...] = ()
    """A candidate that earns one of these warnings is `incorrect`, with that code."""
    accept_warnings: tuple[Risk, ...] = ()
    """A candidate with only these of those warnings may still win a run, and be exported."""
    show_compiled: bool = False
    """For an audit: also give the kernels that `torch.compile` generates for the reference."""

    @field_validator("target_gpu")
    @classmethod
    def _known_gpu(cls, name: str | None) -> str | None:
        return None if name is None else find_target(name).name

    def problem_settings(self) -> ProblemSettings:
        return ProblemSettings(**{name: getattr(self, name) for name in ProblemSettings.model_fields})


def resolve_options(problem: Problem, source: str, options: Options) -> Options:
    """Fills in what the problem and the candidate imply. Done at intake; doing it again changes nothing."""
    form, timeout = format_of(problem), options.timeout
    if "timeout" not in options.model_fields_set:
        timeout = min(form.own_timeout(problem) or timeout, _LONGEST_TIMEOUT)
    backward = options.backward or form.implies_backward(problem, source)
    return options.model_copy(update={"timeout": float(timeout), "backward": backward})
