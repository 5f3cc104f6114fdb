"""Judges between two attempts. A problem may have several. The least recently used go when memory runs short."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from kernelloop.capacity import usable_memory
from kernelloop.settings import warm_problems

from ..devices.inventory import Device
from ..isolation.policy import GIB
from .judges import AttemptHooks, Judge

JudgeKey = tuple[str, str, str]
"""A problem's digest, its settings and the device."""
_MOST_TRAITS, _LONGEST_TRAITS = 1000, 2**16
_WARM_BYTES = 2 * GIB
"""What an idle judge, its baseline and its spare runner hold, on the host and again on a GPU."""


@dataclass(eq=False)
class _Idle:
    key: JudgeKey
    judge: Judge
    device: Device
    rested: threading.Event = field(default_factory=threading.Event)

    def rest(self, hooks: AttemptHooks) -> None:
        try:
            self.judge.rest(hooks)
        finally:
            self.rested.set()

    def close(self) -> None:
        self.rested.wait()
        self.judge.close()


class WarmJudges:
    def __init__(self) -> None:
        self._idle: list[_Idle] = []
        self._tidying: list[threading.Thread] = []
        self._traits: dict[JudgeKey, str] = {}
        self._lock = threading.Lock()

    def traits(self, key: JudgeKey) -> str | None:
        """They outlast a judge, so that the next needs no audit, and no baseline for a wrong candidate."""
        return self._traits.get(key)

    def take(self, key: JudgeKey) -> Judge | None:
        """One that is still coming to rest is ready sooner than a new one."""
        with self._lock:
            alike = [each for each in reversed(self._idle) if each.key == key]
            if not alike:
                return None
            self._idle.remove(chosen := max(alike, key=lambda each: each.rested.is_set()))
        chosen.rested.wait()
        if chosen.judge.is_whole:
            return chosen.judge
        chosen.close()
        return None

    def keep(
        self, key: JudgeKey, judge: Judge, device: Device, hooks: AttemptHooks, then: Callable[[], None]
    ) -> threading.Thread:
        """Returns at once. The thread brings the judge to rest, ends those that are too many, and calls `then`."""
        idle = _Idle(key, judge, device)
        thread = threading.Thread(target=self._tidy, args=(idle, hooks, _room(device), then), name="rest", daemon=True)
        with self._lock:
            if judge.traits and len(judge.traits) <= _LONGEST_TRAITS:
                self._traits = dict([*self._traits.items(), (key, judge.traits)][-_MOST_TRAITS:])
            thread.start()
            self._idle.append(idle)
            self._tidying = [*filter(threading.Thread.is_alive, self._tidying), thread]
        return thread

    def close(self, device: Device | None = None) -> None:
        """All, or those that hold memory on this device."""
        if device is None:
            for thread in self._tidying:
                thread.join()
        self._close_those(lambda: [each for each in self._idle if device is None or each.device.name == device.name])

    def _tidy(self, idle: _Idle, hooks: AttemptHooks, room: int, then: Callable[[], None]) -> None:
        try:
            idle.rest(hooks)
            self._close_those(lambda: self._surplus(idle.device, room))
        finally:
            then()

    def _surplus(self, device: Device, room: int) -> list[_Idle]:
        neighbours = [each for each in self._idle if each.device.name == device.name]
        return neighbours[: max(len(neighbours) - room, 0)]

    def _close_those(self, choose: Callable[[], list[_Idle]]) -> None:
        with self._lock:
            chosen = choose()
            self._idle = [each for each in self._idle if each not in chosen]
        for each in chosen:
            each.close()


def _room(device: Device) -> int:
    """A fifth of the device's memory, and of the host's."""
    if (chosen := warm_problems()) is not None:
        return chosen
    return max(min(usable_memory(), device.memory_bytes or usable_memory()) // 5 // _WARM_BYTES, 1)
