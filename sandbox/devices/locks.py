"""One lock for each device, shared by every kernelloop process on the machine. The kernel frees it if one dies."""

import fcntl
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kernelloop.errors import Cancelled
from kernelloop.settings import locks_folder

from .inventory import Device

_POLL_SECONDS = 0.005


class DeviceLock:
    def __init__(self, choices: Sequence[Device], cancel: threading.Event) -> None:
        self._choices = choices
        self._cancel = cancel
        self._held: int | None = None

    def acquire(self) -> Device:
        """The first of the choices to come free. After a release, the same one again."""
        names = [device.uuid or device.name for device in self._choices]
        index, self._held = _take(names, fcntl.LOCK_EX, self._cancel)
        self._choices = [self._choices[index]]
        return self._choices[0]

    def release(self) -> None:
        if self._held is not None:
            os.close(self._held)
            self._held = None

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compilers hold no device. They share the cores with each other, but not with an attempt timed on them."""
        was_held = self._held is not None
        self.release()
        _, cores = _take(["cpu"], fcntl.LOCK_SH, self._cancel)
        try:
            yield
        finally:
            os.close(cores)
            # Also after a build that hit its limit: the candidate may catch that error, and go on to be timed.
            if was_held and not self._cancel.is_set():
                self.acquire()


def _take(names: Sequence[str], kind: int, cancel: threading.Event) -> tuple[int, int]:
    # Whoever holds the gate is next, so a stream of sharers or of quick attempts cannot starve it.
    _, gate = _poll([f"{'+'.join(name[-8:] for name in names)}.gate"], fcntl.LOCK_EX, cancel)
    try:
        return _poll(names, kind, cancel)
    finally:
        os.close(gate)


def _poll(names: Sequence[str], kind: int, cancel: threading.Event) -> tuple[int, int]:
    files = [_open(name) for name in names]
    try:
        while not cancel.is_set():
            for index, file in enumerate(files):
                with suppress(BlockingIOError):
                    fcntl.flock(file, kind | fcntl.LOCK_NB)
                    return index, files.pop(index)
            time.sleep(_POLL_SECONDS)
        raise Cancelled
    finally:
        for file in files:
            os.close(file)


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
