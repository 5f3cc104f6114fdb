"""The locks of each device, shared by every kernelloop process on the machine. The kernel frees them if one dies.

An attempt occupies a device from start to end: alone, or in one of a few seats. Those in seats also take its compute
lock, together for checks and one at a time for timing.
"""

import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from kernelloop.errors import Cancelled
from kernelloop.settings import locks_folder

from .inventory import Device

SEATS = 8
_POLL_SECONDS = 0.002
_NOTICEABLE_SECONDS = 1.0


class DeviceLock:
    def __init__(self, choices: Sequence[Device], cancel: threading.Event) -> None:
        self._choices = choices
        self._cancel = cancel
        self._occupied: list[int] = []
        self._computing: list[int] = []
        self.is_alone = False
        self.on_long_wait: Callable[[], None] = lambda: None

    def acquire(self, *, alone: bool = True) -> Device:
        """The first of the choices to come free, or with the fewest others. After a release, the same one again."""
        self.release()
        if not alone:
            seats = [(f"{_name(device)}.seat{seat}", device) for seat in range(SEATS) for device in self._choices]
            index, seat = self._take([name for name, _ in seats], fcntl.LOCK_EX)
            self._occupied, self._choices = [seat], [seats[index][1]]
        index, held = self._take([*map(_name, self._choices)], fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        self._occupied.append(held)
        self._choices, self.is_alone = [self._choices[index]], alone
        return self._choices[0]

    def compute(self, kind: int | None) -> None:
        """Takes the compute lock in this way, in place of any other."""
        while self._computing:
            os.close(self._computing.pop())
        if kind == fcntl.LOCK_EX:
            # Between two timings, all who wait to check get in together.
            self._computing.append(self._take([f"{self._compute_name}.next"], fcntl.LOCK_EX)[1])
            time.sleep(3 * _POLL_SECONDS)
        if kind is not None:
            self._computing.append(self._take([self._compute_name], kind)[1])

    def is_wanted(self) -> bool:
        """Whether someone waits for the compute lock."""
        gate = _open(_gate_of([self._compute_name]))
        try:
            fcntl.flock(gate, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(gate)
        return False

    def release(self) -> None:
        self.compute(None)
        while self._occupied:
            os.close(self._occupied.pop())

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compilers hold no device. They share the cores with each other, but not with an attempt timed on them."""
        was_held = bool(self._occupied)
        self.release()
        _, cores = self._take(["cpu"], fcntl.LOCK_SH)
        try:
            yield
        finally:
            os.close(cores)
            # Also after a build that hit its limit: the candidate may catch that error, and go on to be timed.
            if was_held and not self._cancel.is_set():
                self.acquire(alone=self.is_alone)

    @property
    def _compute_name(self) -> str:
        return f"{_name(self._choices[0])}.compute"

    def _take(self, names: Sequence[str], kind: int) -> tuple[int, int]:
        # Whoever holds the gate is next, so a stream of sharers or of quick attempts cannot starve it.
        noticed_at = time.monotonic() + _NOTICEABLE_SECONDS
        _, gate = self._poll([_gate_of(names)], fcntl.LOCK_EX, noticed_at)
        try:
            return self._poll(names, kind, noticed_at)
        finally:
            os.close(gate)

    def _poll(self, names: Sequence[str], kind: int, noticed_at: float) -> tuple[int, int]:
        files = [_open(name) for name in names]
        try:
            while not self._cancel.is_set():
                for index, file in enumerate(files):
                    with suppress(BlockingIOError):
                        fcntl.flock(file, kind | fcntl.LOCK_NB)
                        return index, files.pop(index)
                if time.monotonic() > noticed_at:
                    self.on_long_wait()
                time.sleep(_POLL_SECONDS)
            raise Cancelled
        finally:
            for file in files:
                os.close(file)


def _name(device: Device) -> str:
    return device.uuid or device.name


def _gate_of(names: Sequence[str]) -> str:
    return f"{hashlib.sha256(' '.join(names).encode()).hexdigest()[:16]}.gate"


def _open(name: str) -> int:
    folder = locks_folder()
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_CLOEXEC
    try:
        file = os.open(folder / name, flags | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(folder / name, flags)
    os.fchmod(file, 0o444)
    return file
