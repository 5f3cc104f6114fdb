"""Keeps what torch.compile made for a problem's reference, so that its next judge does not compile it again."""

import hashlib
import importlib.metadata
import json
import os
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

from ...problems.spec import Problem, ProblemSettings
from ..compile.cache import Cache
from ..devices.inventory import Device

INDUCTOR_FOLDER = "inductor"
TRITON_FOLDER = f"{INDUCTOR_FOLDER}/triton"
_ARCHIVE = "inductor.zip"
_LARGEST_BYTES = 2**29


class CompiledBaseline:
    """Only the problem's own code writes or reads it. No candidate does, and no other problem."""

    def __init__(self, cache: Cache, problem: Problem, settings: ProblemSettings, device: Device) -> None:
        facts = [problem.digest, settings.model_dump_json(), device.hardware, importlib.metadata.version("torch")]
        self._cache = cache
        self._key = "baseline-" + hashlib.sha256(ascii(facts).encode()).hexdigest()
        self._restored = False

    def restore(self, scratch: Path) -> None:
        """Before the runner starts. Inductor compiles whatever it then misses."""
        with suppress(OSError), self._cache.workspace() as workspace:
            if self._cache.fetch(self._key, workspace):
                with ZipFile(workspace / _ARCHIVE) as archive:
                    archive.extractall(scratch)
                _point_groups_here(scratch / TRITON_FOLDER)
                self._restored = True

    def save(self, scratch: Path) -> None:
        """Only once the runner has ended, so that it cannot swap a file for a link."""
        if self._restored:
            return
        with suppress(OSError, ValueError), self._cache.workspace() as workspace:
            files = plain_files(scratch / INDUCTOR_FOLDER)
            if 0 < sum(path.stat().st_size for path in files) <= _LARGEST_BYTES:
                with ZipFile(workspace / _ARCHIVE, "w", strict_timestamps=False) as archive:
                    for path in files:
                        archive.write(path, path.relative_to(scratch))
                self._cache.publish(self._key, [workspace / _ARCHIVE])


def _point_groups_here(folder: Path) -> None:
    """Triton lists the files of a kernel by their full paths, and compiles it again if one is missing."""
    for group in folder.glob("*/__grp__*"):
        with suppress(ValueError, KeyError, TypeError):
            paths = {name: str(group.parent / name) for name in json.loads(group.read_text())["child_paths"]}
            group.write_text(json.dumps({"child_paths": paths}))


def plain_files(folder: Path) -> list[Path]:
    """A link could lead to files that the sandbox hides."""
    if folder.is_symlink():
        return []
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if not path.is_symlink() and path.is_file()]
