"""Keeps judges warm between attempts. A problem may have several. The least recently used go when memory runs short."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from kernelloop.capacity import usable_memory
from kernelloop.errors import KernelloopError
from kernelloop.settings import warm_problems

from ..devices.inventory import Device
from ..devices.locks import DeviceLock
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
        self._closed = threading.Event()

    def traits(self, key: JudgeKey) -> str | None:
        """What the problem's audit found.

        It outlasts the judge, so the next one needs no audit, and starts no baseline for a wrong candidate.
        """
        return self._traits.get(key)

    def take(self, key: JudgeKey) -> Judge | None:
        """Takes a warm judge, if there is one.

        It waits for one that is still cleaning up, which is quicker than a new one.
        """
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

    def expect(self, key: JudgeKey, device: Device, start: Callable[[], Judge]) -> threading.Thread | None:
        """Notes that an attempt will need a judge after its build.

        A warm one becomes the last to be evicted. Without one, the returned thread starts one.
        """
        with self._lock:
            if warm := next((each for each in reversed(self._idle) if each.key == key), None):
                self._idle = [*(each for each in self._idle if each is not warm), warm]
                return None
            return self._in_background(self._start_early, key, device, start) if _room(device) else None

    def _start_early(self, key: JudgeKey, device: Device, start: Callable[[], Judge]) -> None:
        """Starts a judge ahead.

        It holds a memory slice, so it takes no memory from an attempt that has the device alone.
        """
        lock = DeviceLock([device], self._closed)
        # The attempt meets the same fault when it starts a judge itself, and reports it.
        with suppress(KernelloopError, OSError), ExitStack() as stack:
            stack.callback(lock.release)
            lock.acquire(alone=False)
            if any(each.key == key for each in self._idle):  # An attempt has left one meanwhile.
                return
            idle = _Idle(key, start())
            idle.judge.open_device(self._closed)
            idle.rested.set()
            with self._lock:
                surplus = self._admit(idle, device) if idle.judge.is_whole and not self._closed.is_set() else [idle]
            for each in surplus:
                each.close()

    def keep(
        self, key: JudgeKey, judge: Judge, device: Device, hooks: AttemptHooks, then: Callable[[], None]
    ) -> threading.Thread:
        """Keeps a judge warm, and returns at once.

        A thread lets it clean up, ends the judges that are too many, and calls `then`.
        """
        idle = _Idle(key, judge)
        with self._lock:
            if judge.traits and len(judge.traits) <= _LONGEST_TRAITS:
                self._traits = dict([*self._traits.items(), (key, judge.traits)][-_MOST_TRAITS:])
            return self._in_background(_tidy, idle, hooks, self._admit(idle, device), then)

    def _admit(self, idle: _Idle, device: Device) -> list[_Idle]:
        """Adds a judge, and returns those that must be evicted for it."""
        neighbours = [*self._idle_on(device), idle]
        surplus = neighbours[: max(len(neighbours) - _room(device), 0)]
        self._idle = [each for each in (*self._idle, idle) if each not in surplus]
        return surplus

    def _in_background(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(target=work, args=arguments, name="judges", daemon=True)
        thread.start()
        self._tidying = [*filter(threading.Thread.is_alive, self._tidying), thread]
        return thread

    def close(self, device: Device | None = None) -> None:
        """Closes all judges, or those that hold memory on this device."""
        if device is None:
            self._closed.set()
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
    """How many judges stay warm: as many as fit in a fifth of the device's memory and of the host's."""
    if (chosen := warm_problems()) is not None:
        return chosen
    return max(min(usable_memory(), device.memory_bytes or usable_memory()) // 5 // _WARM_BYTES, 1)
