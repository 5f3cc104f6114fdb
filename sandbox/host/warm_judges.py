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
        idle, room = _Idle(key, judge), _room(device)
        with self._lock:
            if judge.traits and len(judge.traits) <= _LONGEST_TRAITS:
                self._traits = dict([*self._traits.items(), (key, judge.traits)][-_MOST_TRAITS:])
            neighbours = [*self._idle_on(device), idle]
            surplus = neighbours[: max(len(neighbours) - room, 0)]
            thread = threading.Thread(target=_tidy, args=(idle, hooks, surplus, then), name="rest", daemon=True)
            thread.start()
            self._idle = [each for each in (*self._idle, idle) if each not in surplus]
            self._tidying = [*filter(threading.Thread.is_alive, self._tidying), thread]
        return thread

    def close(self, device: Device | None = None) -> None:
        """All, or those that hold memory on this device."""
        with self._lock:
            chosen, tidying = (self._idle_on(device), []) if device else (self._idle, self._tidying)
            self._idle = [each for each in self._idle if each not in chosen]
        for each in chosen:
            each.close()
        for thread in tidying:
            thread.join()

    def _idle_on(self, device: Device) -> list[_Idle]:
        return [each for each in self._idle if each.key[-1] == device.name]


def _tidy(idle: _Idle, hooks: AttemptHooks, surplus: list[_Idle], then: Callable[[], None]) -> None:
    try:
        idle.rest(hooks)
        for each in surplus:
            each.close()
    finally:
        then()


def _room(device: Device) -> int:
    """A fifth of the device's memory, and of the host's."""
    if (chosen := warm_problems()) is not None:
        return chosen
    return max(min(usable_memory(), device.memory_bytes or usable_memory()) // 5 // _WARM_BYTES, 1)
