"""In an export, this file is a copy of the one that it imports from."""

from ..standalone.snapshot import Snapshot, holders_in

__all__ = ["Snapshot", "holders_in"]
