"""Tells at once which workers on this machine have died, so that their jobs need not wait out a lease."""

import fcntl
from pathlib import Path

from kernelloop.errors import unwritable_home
from kernelloop.settings import home_folder

from ..discovery import is_locked


class Presence:
    """A file that stays locked for as long as its process lives."""

    def __init__(self, worker_id: str) -> None:
        try:
            self._path = _folder() / f"{worker_id}.alive"
            unlocked = self._path.with_suffix(".new")
            self._file = unlocked.open("w")
        except OSError as error:
            raise unwritable_home(error) from None
        fcntl.flock(self._file, fcntl.LOCK_EX)
        unlocked.rename(self._path)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def dead_workers() -> list[str]:
    return [path.stem for path in _folder().glob("*.alive") if not is_locked(path)]


def clear(worker_id: str) -> None:
    (_folder() / f"{worker_id}.alive").unlink(missing_ok=True)


def _folder() -> Path:
    folder = home_folder() / "workers"
    folder.mkdir(exist_ok=True)
    return folder
