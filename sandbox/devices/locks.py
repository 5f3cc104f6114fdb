"""The locks of each device, shared by every kernelloop process on the machine. The kernel frees them if one dies.

An attempt occupies a device from start to end: alone, or in as many of a few seats as its memory needs. Those in seats
also take its compute lock, together for checks and one at a time for timing.

Each lock is held twice. Its file reaches other containers that mount the same folder, but a cleaner may delete it.
Its byte of `/dev/full` cannot be deleted, and confined code cannot open that device.
"""

import errno
import fcntl
import hashlib
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from kernelloop.errors import Cancelled
from kernelloop.settings import locks_folder

from .inventory import Device

SEATS = 8
_ANCHOR = "/dev/full"
_SET_OWN_LOCK = 37
"""F_OFD_SETLK, which conda's Python lacks. Such a lock belongs to one open file, and not to the whole process."""
_POLL_SECONDS = 0.002
_NOTICEABLE_SECONDS = 1.0


class _Lock:
    def __init__(self, name: str) -> None:
        self._file = _open(name)
        self._byte = int.from_bytes(hashlib.sha256(bytes(locks_folder() / name)).digest()[:7])
        self._anchor = os.open(_ANCHOR if os.access(_ANCHOR, os.W_OK) else os.devnull, os.O_RDWR | os.O_CLOEXEC)

    def try_take(self, kind: int) -> bool:
        record = struct.pack("hhqqi4x", fcntl.F_WRLCK if kind == fcntl.LOCK_EX else fcntl.F_RDLCK, 0, self._byte, 1, 0)
        try:
            fcntl.flock(self._file, kind | fcntl.LOCK_NB)
            fcntl.fcntl(self._anchor, _SET_OWN_LOCK, record)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                fcntl.flock(self._file, fcntl.LOCK_UN)
                return False
            # Otherwise this kernel cannot lock a device, and the file must do.
        return True

    def close(self) -> None:
        os.close(self._anchor)
        os.close(self._file)


class DeviceLock:
    def __init__(self, choices: Sequence[Device], cancel: threading.Event) -> None:
        self._choices = choices
        self._cancel = cancel
        self._occupied: list[_Lock] = []
        self._computing: list[_Lock] = []
        self._reservation: _Lock | None = None
        self._presence: _Lock | None = None
        """Until the release, also while it waits: it has memory on the device."""
        self._is_compiling = False
        self.is_alone = False
        self.seats = 1
        self.had_company = False
        """Whether others kept memory on the device while it was there alone."""
        self.on_long_wait: Callable[[], None] = lambda: None

    def acquire(self, *, alone: bool = True, seats: int = 1) -> Device:
        """The first of the choices to come free, or with the fewest others. After a release, the same one again."""
        self._leave()
        self.seats = seats
        if not alone:
            self._sit_down()
        index, held = self._take([*map(_name, self._choices)], fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        self._occupied.append(held)
        self._choices, self.is_alone = [self._choices[index]], alone
        self._be_present()
        return self._choices[0]

    def acquire_vacant(self) -> Device:
        """Alone, once those that are halfway have finished. Nobody starts meanwhile."""
        self._choices = self._choices[:1]
        with closing(self._take([self._named("entrance")], fcntl.LOCK_EX)[1]):
            while True:
                self._take([self._named("presence")], fcntl.LOCK_EX)[1].close()
                device = self.acquire()
                if not self.had_company:
                    return device
                self.release()

    def reserve(self) -> None:
        """A seat that only one has at a time, until its release: it fills much memory before it takes the device."""
        self._leave()
        self._reservation = self._reservation or self._take([self._named("large")], fcntl.LOCK_EX)[1]
        self.acquire(alone=False)

    def compute(self, kind: int | None) -> None:
        """Takes the compute lock in this way, in place of any other."""
        while self._computing:
            self._computing.pop().close()
        if kind == fcntl.LOCK_EX:
            # Between two timings, all who wait to check get in together.
            self._computing.append(self._take([self._named("compute.next")], fcntl.LOCK_EX)[1])
            time.sleep(3 * _POLL_SECONDS)
        if kind is not None:
            self._computing.append(self._take([self._named("compute")], kind)[1])

    def is_wanted(self) -> bool:
        """Whether someone waits for the compute lock."""
        return not _is_free(_gate_of([self._named("compute")]), fcntl.LOCK_SH)

    def release(self) -> None:
        self._leave()
        for lock in filter(None, (self._reservation, self._presence)):
            lock.close()
        self._reservation, self._presence, self.had_company = None, None, False

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compilers hold no device. They share the cores with each other, but not with an attempt timed on them."""
        was_held = bool(self._occupied)
        self._leave()
        # Taken twice, it would wait behind an attempt that waits for it.
        cores = None if self._is_compiling else self._take(["cpu"], fcntl.LOCK_SH)[1]
        self._is_compiling = True
        try:
            yield
        finally:
            if cores:
                cores.close()
                self._is_compiling = False
            # Also after a build that hit its limit: the candidate may catch that error, and go on to be timed.
            if was_held and not self._cancel.is_set():
                self.acquire(alone=self.is_alone, seats=self.seats)

    def _named(self, part: str, device: Device | None = None) -> str:
        return f"{_name(device or self._choices[0])}.{part}"

    def _be_present(self) -> None:
        if self._presence:
            self._presence.close()
            self._presence = None
        if self.is_alone:
            self.had_company |= not _is_free(self._named("presence"), fcntl.LOCK_EX)
        self._presence = self._poll([self._named("presence")], fcntl.LOCK_SH, math.inf)[1]

    def _await_an_entrance(self) -> None:
        entrances = [self._named("entrance", device) for device in self._choices]
        index, entrance = self._poll(entrances, fcntl.LOCK_SH, time.monotonic() + _NOTICEABLE_SECONDS)
        entrance.close()
        self._choices = [
            device
            for place, device in enumerate(self._choices)
            if place == index or _is_free(entrances[place], fcntl.LOCK_SH)
        ]

    def _sit_down(self) -> None:
        """Seats are gathered behind the gate, or two attempts could each wait for those of the other."""
        if self._presence is None:
            self._await_an_entrance()
        free = [(self._named(f"seat{seat}", device), device) for seat in range(SEATS) for device in self._choices]
        with self._next_for([name for name, _ in free]) as noticed_at:
            for _ in range(self.seats):
                index, seat = self._poll([name for name, _ in free], fcntl.LOCK_EX, noticed_at)
                self._occupied.append(seat)
                self._choices = [free.pop(index)[1]]
                free = [each for each in free if each[1] in self._choices]

    def _leave(self) -> None:
        self.compute(None)
        while self._occupied:
            self._occupied.pop().close()

    def _take(self, names: Sequence[str], kind: int) -> tuple[int, _Lock]:
        with self._next_for(names) as noticed_at:
            return self._poll(names, kind, noticed_at)

    @contextmanager
    def _next_for(self, names: Sequence[str]) -> Iterator[float]:
        """Whoever holds the gate is next, so a stream of sharers or of quick attempts cannot starve it."""
        noticed_at = time.monotonic() + _NOTICEABLE_SECONDS
        with closing(self._poll([_gate_of(names)], fcntl.LOCK_EX, noticed_at)[1]):
            yield noticed_at

    def _poll(self, names: Sequence[str], kind: int, noticed_at: float) -> tuple[int, _Lock]:
        locks = [_Lock(name) for name in names]
        try:
            while not self._cancel.is_set():
                for index, lock in enumerate(locks):
                    if lock.try_take(kind):
                        return index, locks.pop(index)
                if time.monotonic() > noticed_at:
                    self.on_long_wait()
                time.sleep(_POLL_SECONDS)
            raise Cancelled
        finally:
            for lock in locks:
                lock.close()


def _is_free(name: str, kind: int) -> bool:
    with closing(_Lock(name)) as lock:
        return lock.try_take(kind)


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
