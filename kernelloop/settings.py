"""Where kernelloop keeps things on this machine."""

import os
from pathlib import Path


def home_folder() -> Path:
    """The database and logs."""
    return _folder("KERNELLOOP_HOME", "XDG_DATA_HOME", ".local/share")


def cache_folder() -> Path:
    """Whatever can be rebuilt."""
    return _folder("KERNELLOOP_CACHE", "XDG_CACHE_HOME", ".cache")


def _folder(own_variable: str, xdg_variable: str, xdg_default: str) -> Path:
    chosen = os.environ.get(own_variable)
    base = os.environ.get(xdg_variable) or Path.home() / xdg_default
    folder = (Path(chosen).expanduser() if chosen else Path(base) / "kernelloop").resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


TIMEOUT_SECONDS = 180.0
