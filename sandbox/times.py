"""Measured times and their intervals. Stored as JSON in verdicts, so fields are added and never renamed."""

from typing import Self

from kernelloop.record import Record

_WIDEST_TIE, _WORTHWHILE = 1.35, 1.1
"""High end over low end, and a speed-up. On a quiet machine, a tie's ends are within 1.3 of each other."""


class Speedup(Record):
    """Baseline time over candidate time, with its 95% interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_gain(self) -> bool:
        return self.low > 1.0

    @property
    def too_noisy(self) -> bool:
        """Whether the interval is too wide to show a gain, or to rule out one that is worth having."""
        return not self.is_gain and self.high > max(_WORTHWHILE, _WIDEST_TIE * self.low)

    def meets(self, other: Self) -> bool:
        """Whether the two cannot be told apart."""
        return self.low <= other.high and other.low <= self.high


class Timing(Record):
    """Microseconds for one call."""

    median_us: float
    calls: int
    samples_us: list[float]
    """The mean of each burst, as credited."""
    marked_us: list[float] = []
    """The same as measured between the runner's marks, before any correction."""
    outer_us: list[float] = []
    """The same as measured from outside, less what a burst costs without a model."""
    waiting_shares: list[float] = []
    """The share of each marked time that went to other processes. 1 if another was on the GPU."""


class KernelTime(Record):
    """A GPU kernel, or on the CPU an operator or extension function, over one call."""

    name: str
    launches: int
    total_us: float
    custom: bool
    """The candidate's own, and not torch's or a vendor library's."""
    registers: int | None = None
    shared_bytes: int | None = None
    counters: dict[str, float] = {}
    """Nsight Compute's main counters, if `Options.counters` asked for them."""
    operator: str | None = None
    """The torch operator that launched it on a GPU."""

    @property
    def label(self) -> str:
        """For where a name is cut short: torch's kernels differ only after a hundred characters."""
        name = self.name.replace("at::native::", "").replace("(anonymous namespace)::", "")
        return f"{self.operator} -> {name}" if self.operator else name


class CaseResult(Record):
    """One timed shape."""

    name: str
    weight: float
    times: dict[str, Timing]
    """Keyed by `candidate` and by each baseline."""
    speedup: dict[str, Speedup]
    device_times: dict[str, Timing] = {}
    """The same on the device alone, for those that have such a time."""
    device_speedup: dict[str, Speedup] = {}
    host_us: float | None = None
    """What the host takes to make one call, launches included, if it need not wait for the device."""
    confirmable_us: float
    """How much of a call's time, beyond a twentieth, a runner that set out to could hide from the judge."""
    floor_us: float | None = None
    """The time to read the inputs and weights and write the outputs once, at the device's peak bandwidth."""
    compute_floor_us: float | None = None
    """The time for the reference's matrix products and convolutions, at the device's peak rate."""
    floor_needs_tensor_cores: bool = False
    kernels: list[KernelTime] = []
    custom_share: float | None = None
