"""How a command finds the server that runs on its own machine."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelloop import settings


class LocalServer(NamedTuple):
    url: str
    token: str
    """Good for as long as that server runs."""
    setting: str
    database: str


@contextlib.contextmanager
def advertise(url: str, token: str) -> Iterator[None]:
    """The note is locked while its server lives, so one that a killed server left behind is not believed."""
    import fcntl

    path = settings.home_folder() / "server.json"
    draft = path.with_suffix(f".{os.getpid()}")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        json.dump(LocalServer(url, token, _setting(), _database())._asdict(), note)
        note.flush()
        draft.replace(path)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(note.fileno())):
                    path.unlink()


def running_server() -> LocalServer | None:
    try:
        path = settings.home_folder() / "server.json"
        return LocalServer(**json.loads(path.read_text())) if is_locked(path) else None
    except (OSError, ValueError, TypeError):
        return None


def find_local_server() -> LocalServer | None:
    """The running server, if it would judge and record just as this process would."""
    server = running_server()
    if server is None or server.setting != _setting() or _database() not in ("", server.database):
        return None
    return server


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _setting() -> str:
    """The packages that a candidate can import, and the GPUs that it may use."""
    return f"{sys.prefix} {os.environ.get('CUDA_VISIBLE_DEVICES')}"


def _database() -> str:
    url = settings.database_url()
    return hashlib.sha256(url.encode()).hexdigest()[:8] if url else ""
