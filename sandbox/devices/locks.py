"""The locks of each device, shared by every kernelloop process on the machine. The OS frees them if one dies.

An attempt occupies a device from start to end: either alone, or by holding as many of the GPU's `MEMORY_SLICES` as its
memory needs. Attempts that hold slices also take the GPU's compute lock: shared for checks, exclusive for timing. To
have a GPU alone, an attempt waits until all slices are free. So a mix of very large problems and small ones is
slow for all.

Each lock is held twice. Its file reaches other containers that mount the same folder, but a cleaner may delete it. Its
byte of `/dev/full` cannot be deleted, and confined code cannot open that device.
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

MEMORY_SLICES, SLICE_OF_MEMORY = 8, 1 / 10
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
        self._computes_as: int | None = None
        self._reservation: _Lock | None = None
        self._presence: _Lock | None = None
        """Shows that the attempt has memory on the device. Held until `release`, also while the attempt waits."""
        self._is_compiling = False
        self.is_alone = False
        self.slices = 1
        self.was_shared = False
        """Whether others kept memory on the device while it was there alone."""
        self.on_long_wait: Callable[[], None] = lambda: None

    def acquire(self, *, alone: bool = True, slices: int = 1) -> Device:
        """Occupies the first device to come free, or the one with the fewest users.

        After a release, the same one again.
        """
        self._leave()
        self.slices = slices
        if not alone:
            self._take_slices()
        index, held = self._take([*map(_name, self._choices)], fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        self._occupied.append(held)
        self._choices, self.is_alone = [self._choices[index]], alone
        self._mark_presence()
        return self._choices[0]

    def acquire_vacant(self) -> Device:
        """Occupies a device alone, once the attempts in progress have finished. No other starts meanwhile."""
        self._choices = self._choices[:1]
        with closing(self._take([self._named("entrance")], fcntl.LOCK_EX)[1]):
            while True:
                self._take([self._named("presence")], fcntl.LOCK_EX)[1].close()
                device = self.acquire()
                if not self.was_shared:
                    return device
                self.release()

    def reserve(self) -> None:
        """Takes one slice, and the lock that admits one large attempt at a time.

        Such an attempt fills much memory before it takes the whole device.
        """
        self._leave()
        self._reservation = self._reservation or self._take([self._named("large")], fcntl.LOCK_EX)[1]
        self.acquire(alone=False)

    def compute(self, kind: int | None) -> None:
        """Takes the compute lock as `LOCK_SH` or `LOCK_EX`, in place of how it was held. None releases it."""
        self._computes_as = kind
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
        self._reservation, self._presence, self.was_shared = None, None, False

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Gives up the device during a build.

        Compilers share the cores with each other, but not with an attempt that is timed on the CPU.
        """
        was_held, computed_as = bool(self._occupied), self._computes_as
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
                self.acquire(alone=self.is_alone, slices=self.slices)
                self.compute(computed_as)

    def _named(self, part: str, device: Device | None = None) -> str:
        return f"{_name(device or self._choices[0])}.{part}"

    def _mark_presence(self) -> None:
        if self._presence:
            self._presence.close()
            self._presence = None
        if self.is_alone:
            self.was_shared |= not _is_free(self._named("presence"), fcntl.LOCK_EX)
        self._presence = self._poll([self._named("presence")], fcntl.LOCK_SH, math.inf)[1]

    def _wait_for_admission(self) -> None:
        entrances = [self._named("entrance", device) for device in self._choices]
        index, entrance = self._poll(entrances, fcntl.LOCK_SH, time.monotonic() + _NOTICEABLE_SECONDS)
        entrance.close()
        self._choices = [
            device
            for place, device in enumerate(self._choices)
            if place == index or _is_free(entrances[place], fcntl.LOCK_SH)
        ]

    def _take_slices(self) -> None:
        """Takes all its slices while it holds the gate lock.

        Otherwise two attempts could each wait for the other's slices.
        """
        if self._presence is None:
            self._wait_for_admission()
        # The files keep this name, which other installed versions on the machine lock too.
        free = [(self._named(f"seat{n}", device), device) for n in range(MEMORY_SLICES) for device in self._choices]
        with self._next_for([name for name, _ in free]) as noticed_at:
            for _ in range(self.slices):
                index, held = self._poll([name for name, _ in free], fcntl.LOCK_EX, noticed_at)
                self._occupied.append(held)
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
        """Holds the gate lock, whose holder is next in line for these locks.

        So a stream of shared holders or of quick attempts cannot starve it.
        """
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
