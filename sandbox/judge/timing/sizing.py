"""How many calls go into a burst: enough to drown what it costs to start one."""

from .bursts import BurstPlan
from .correction import LAUNCH_BOUND_SECONDS
from .turns import Contestant, Turns

BURST_SECONDS = {"cpu": 0.014, "cuda": 0.005}
_SHORT_BURST_SECONDS = 0.003
"""On a busy machine, a process seldom keeps its cores for longer."""
_SLOW_SECONDS, _LONG_REHEARSAL_SECONDS = 3, 0.25
_REHEARSAL = BurstPlan(rehearsal=True)
_WAIT_SECONDS = {"cpu": 0, "cuda": 5e-6}
"""About what a timed call takes beyond a rehearsed one."""
_MOST_GROWTH = 16
_MOST_SHRINKINGS = 2


class BurstSizer:
    def __init__(self, turns: Turns, device: str, most_calls: float) -> None:
        self._turns, self._device, self._most_calls = turns, device, power_of_two(most_calls)
        self._shrinkings_left = _MOST_SHRINKINGS
        self._burst_seconds = BURST_SECONDS[device]

    def rehearse(self) -> None:
        """Finds each runner's burst size, while the GPU is still shared.

        Each process also takes its memory here, which can mean waiting for the driver.
        """
        contestants = self._turns.contestants.values()
        for contestant in contestants:
            contestant.runner.freeze()
        largest = [self._grow(contestant) for contestant in contestants]
        self._align()
        for contestant, rehearsed in zip(contestants, largest, strict=True):
            if self._device == "cuda" and (size := self.behind_gate(contestant)) > rehearsed:
                self._turns.burst(contestant, size, _REHEARSAL)

    def correct(self, rounds: int) -> bool:
        """Resizes the bursts by the judge's clock, whatever the rehearsal said.

        Returns whether any size has changed.
        """
        if self._burst_seconds == _SHORT_BURST_SECONDS:
            return False
        contestants = self._turns.contestants.values()
        before = [each.burst_size for each in contestants]
        for each in contestants:
            size, wanted = self._size_for(each.call_seconds), self._size_for(min(each.paces))
            # Later on, a small change is not worth the rounds that it would cost.
            is_too_short = wanted > size * (1 if rounds == 2 else 2)
            is_too_long = 4 * wanted <= size and self._shrinkings_left > 0
            self._shrinkings_left -= is_too_long
            if is_too_short or is_too_long:
                each.call_seconds = min(each.paces)
        self._align()
        return before != [each.burst_size for each in contestants]

    def shorten(self) -> None:
        """Shortens the bursts on a busy machine, so that some fit between two stalls."""
        self._burst_seconds = _SHORT_BURST_SECONDS
        for each in self._turns.contestants.values():
            each.call_seconds = max(min(each.paces), _SHORT_BURST_SECONDS / each.burst_size)
        self._align()

    def behind_gate(self, contestant: Contestant) -> int:
        """The size of a burst for the time on the device.

        Launching takes no time there, so the candidate's bursts need more calls to be as long.
        """
        size, ours = contestant.burst_size, self._turns.ours
        if contestant is not ours:
            return (ours.device_burst_size or self.behind_gate(ours)) if size == ours.burst_size else size
        return min(4 * size, self._most_calls) if size > 1 and ours.call_seconds < LAUNCH_BOUND_SECONDS else size

    def _grow(self, contestant: Contestant) -> int:
        """Returns the size of its largest burst."""
        size, times = 1, self._turns.burst(contestant, 1, _REHEARSAL)
        if contestant is not self._turns.ours and times.inner < _SLOW_SECONDS:  # Its first call loads its kernels.
            times = self._turns.burst(contestant, 1, _REHEARSAL)
        while True:
            # The judge's clock sees other attempts and the driver too. Most of the runner's calls see neither.
            contestant.call_seconds = min(times.inner / size, times.claimed_call_seconds) + _WAIT_SECONDS[self._device]
            wanted = min(self._size_for(contestant.call_seconds), _MOST_GROWTH * size)
            if wanted <= size:
                return size
            if times.inner > _LONG_REHEARSAL_SECONDS:
                contestant.call_seconds = BURST_SECONDS[self._device] / size
                return size
            size, times = wanted, self._turns.burst(contestant, wanted, _REHEARSAL)

    def _align(self) -> None:
        """Gives runners of similar speed one burst size.

        A longer burst spreads its cold start wider and walks more memory, which would tilt a near tie.
        """
        contestants = self._turns.contestants.values()
        for each in contestants:
            each.burst_size = self._size_for(each.call_seconds)
        ours = self._turns.ours.burst_size
        alike = [each for each in contestants if ours / 2 <= each.burst_size <= ours * 2]
        size = min(each.burst_size for each in alike)
        for each in alike:
            each.burst_size = size

    def _size_for(self, call_seconds: float) -> int:
        return power_of_two(min(self._burst_seconds / max(call_seconds, 1e-9), self._most_calls))


def power_of_two(most: float) -> int:
    """Rounds a burst size down, so that two verdicts of one kernel are likely to use the same size."""
    return 1 << max(int(most), 1).bit_length() - 1
