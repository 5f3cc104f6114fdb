"""Whether anything else is at work on the GPU. Neither a lock nor freezing a process stops what it has launched."""

import math
import time

import torch

from .torch_setup import flush_cache

_QUIET_SECONDS = 0.001
"""Half of the time slice that another process would be given."""
_QUIET_PROBES, _MOST_PROBES = 3, 12
_PATIENCE_SECONDS = 0.2
_SLOWED = 1.05
_READS = 3
_HEAD_START_CYCLES = 200_000
"""In which the host queues the reads. Otherwise a slow moment of its own would pass for slow memory."""


def runs_no_other_kernels() -> bool:
    probe, quick = torch.zeros(1, device="cuda"), 0
    for _ in range(_MOST_PROBES):
        time.sleep(_QUIET_SECONDS / 5)
        start = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize()
        quick = quick + 1 if time.perf_counter() - start < _QUIET_SECONDS else 0
        if quick == _QUIET_PROBES:
            return True
    return False


class QuietWatch:
    """Detects other work on the GPU.

    The driver also wipes freed memory in the background, which takes a sixth of the bandwidth while it lasts.
    """

    def __init__(self) -> None:
        self._best_read = math.inf

    def wait(self) -> bool:
        """Waits a short while for the memory to reach its full speed.

        Returns False if another process kept running kernels.
        """
        deadline, unshared, at_full_speed = time.perf_counter() + _PATIENCE_SECONDS, 0, 0
        while at_full_speed < 2:
            read, waited = _time_reads()
            self._best_read = min(self._best_read, read)
            unshared = unshared + 1 if waited < _QUIET_SECONDS else 0
            at_full_speed = at_full_speed + 1 if unshared and read < _SLOWED * self._best_read else 0
            if time.perf_counter() > deadline:
                self._best_read *= _SLOWED  # A hot GPU stays slower.
                return unshared >= 2
        return True


def _time_reads() -> tuple[float, float]:
    """Seconds on the GPU, and how much longer the host waited for them."""
    device, start = torch.device("cuda", 0), time.perf_counter()
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    flush_cache(device)
    first.record()
    for _ in range(_READS):
        flush_cache(device)
    last.record()
    last.synchronize()
    read = first.elapsed_time(last) / 1000
    return read, time.perf_counter() - start - read
