"""The `KERNELLOOP_*` variables. They are read here alone, each time that they are needed."""

import math
import os
from pathlib import Path

from kernelloop.capacity import usable_memory
from kernelloop.errors import InfraError

TOKEN_VARIABLE = "KERNELLOOP_TOKEN"
CACHE_VARIABLE = "KERNELLOOP_CACHE"
DATABASE_VARIABLE = "KERNELLOOP_DATABASE_URL"


def home_folder() -> Path:
    """Holds the database and logs."""
    return _folder("KERNELLOOP_HOME", "XDG_DATA_HOME", ".local/share")


def cache_folder() -> Path:
    """Holds whatever can be rebuilt."""
    return _folder(CACHE_VARIABLE, "XDG_CACHE_HOME", ".cache")


def locks_folder() -> Path:
    # Not under TMPDIR, which differs between users.
    return Path(os.environ.get("KERNELLOOP_LOCKS") or "/tmp/kernelloop-locks")


def cache_bytes() -> int:
    return int((_number("KERNELLOOP_CACHE_GB") or 10) * 2**30)


def memory_limit() -> int:
    """In bytes, for each confined process."""
    gibibytes = _number("KERNELLOOP_MEMORY_GB")
    return int(gibibytes * 2**30) if gibibytes else usable_memory() // 2


def warm_problems() -> int | None:
    """How many judges each device keeps ready. None leaves that to the memory."""
    count = _number("KERNELLOOP_WARM_PROBLEMS")
    return None if count is None else int(count)


def use_namespaces() -> bool:
    return os.environ.get("KERNELLOOP_NAMESPACES") != "0"


def allows_unconfined() -> bool:
    return os.environ.get("KERNELLOOP_ALLOW_UNCONFINED") == "1"


def header_folders() -> list[Path]:
    """Searched by every build, after the candidate's own."""
    entries = os.environ.get("KERNELLOOP_INCLUDE_PATH", "").split(os.pathsep)
    return [Path(entry).expanduser().resolve() for entry in entries if entry]


def kernelgym_tolerance() -> float | None:
    return _number("KERNELLOOP_KERNELGYM_TOLERANCE")


def target_gpu() -> str | None:
    """What `check` and `mcp` compile for where there is no GPU."""
    return os.environ.get("KERNELLOOP_TARGET_GPU", "").strip() or None


def server_url() -> str | None:
    return os.environ.get("KERNELLOOP_URL") or None


def token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def database_url() -> str | None:
    return os.environ.get(DATABASE_VARIABLE) or None


def _folder(own_variable: str, xdg_variable: str, xdg_default: str) -> Path:
    chosen = os.environ.get(own_variable)
    base = os.environ.get(xdg_variable) or Path.home() / xdg_default
    folder = (Path(chosen).expanduser() if chosen else Path(base) / "kernelloop").resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _number(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        if 0 <= (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise InfraError(f"{variable} must be a number, 0 or more, and is {text!r}.", "bad_setting")
