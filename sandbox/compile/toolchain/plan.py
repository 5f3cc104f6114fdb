"""What goes into a way of building, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..request import BuildRequest
from .flags import Flags
from .targets import Targets


@dataclass(frozen=True)
class BuildPlan:
    request: BuildRequest
    flags: Flags
    targets: Targets


@dataclass(frozen=True)
class Built:
    path: str
    """`split`, `lean`, `full` or `stock`."""
    reason: str | None
    """Why a faster way was not taken."""
    log: str
    libraries: Sequence[Path] = ()
    """Empty if the build failed."""


class NeedsStock(Exception):
    """The fast path cannot be sure of giving stock's answer. The message says why."""
