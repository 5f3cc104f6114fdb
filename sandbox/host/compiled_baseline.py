"""Keeps what torch.compile made for a problem's reference, so that its next judge does not compile it again."""

import hashlib
import importlib.metadata
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

from ...problems.spec import Problem, ProblemSettings
from ..compile.cache import Cache
from ..devices.inventory import Device
from .compiler_caches import INDUCTOR_FOLDER, LARGEST_BYTES, plain_files, point_groups_here

_ARCHIVE = "inductor.zip"


class CompiledBaseline:
    """One problem's cached `torch.compile` output. No candidate and no other problem reads or writes it."""

    def __init__(self, cache: Cache, problem: Problem, settings: ProblemSettings, device: Device) -> None:
        facts = [problem.digest, settings.model_dump_json(), device.hardware, importlib.metadata.version("torch")]
        self._cache = cache
        self._key = "baseline-" + hashlib.sha256(ascii(facts).encode()).hexdigest()
        self._restored = False

    def restore(self, scratch: Path) -> None:
        """Fills the runner's caches before it starts. Inductor compiles whatever is still missing."""
        with suppress(OSError), self._cache.workspace() as workspace:
            if self._cache.fetch(self._key, workspace):
                with ZipFile(workspace / _ARCHIVE) as archive:
                    archive.extractall(scratch)
                point_groups_here(scratch)
                self._restored = True

    def save(self, scratch: Path) -> None:
        """Stores the runner's caches.

        Call it only once the runner has ended, so that it cannot swap a file for a link.
        """
        if self._restored:
            return
        with suppress(OSError, ValueError), self._cache.workspace() as workspace:
            files = plain_files(scratch / INDUCTOR_FOLDER)
            if 0 < sum(path.stat().st_size for path in files) <= LARGEST_BYTES:
                with ZipFile(workspace / _ARCHIVE, "w", strict_timestamps=False) as archive:
                    for path in files:
                        archive.write(path, path.relative_to(scratch))
                self._cache.publish(self._key, [workspace / _ARCHIVE])
