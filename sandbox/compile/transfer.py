"""Carries finished builds from one machine's cache to another's."""

import io
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from .cache import build_cache

_KEY = re.compile(r"[0-9a-f]{40}")
_MEMBER = re.compile(rf"(?P<key>{_KEY.pattern})/\w[\w.+-]*")


def export_builds(cache: Path, keys: Sequence[str]) -> bytes:
    """The entries that `BuildReport.key` names. One that is no longer cached is left out, and is built again."""
    store, data = build_cache(cache), io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key in sorted(set(filter(_KEY.fullmatch, keys))):
            with store.workspace() as folder:
                store.fetch(key, folder)
                for path in folder.iterdir():
                    archive.write(path, f"{key}/{path.name}")
    return data.getvalue()


def import_builds(cache: Path, data: bytes) -> None:
    """`data` must come from a trusted worker's `export_builds`: later attempts load what it holds."""
    store = build_cache(cache)
    with zipfile.ZipFile(io.BytesIO(data)) as archive, store.workspace() as folder:
        if odd := [name for name in archive.namelist() if not _MEMBER.fullmatch(name)]:
            raise ValueError(f"{odd[0]!r} is not a file of a build")
        archive.extractall(folder)
        for entry in folder.iterdir():
            store.publish(entry.name, list(entry.iterdir()))
