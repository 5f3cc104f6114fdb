"""The folders and confined commands of one build."""

import re
import shlex
import stat
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelloop.errors import ToolchainError

from ...isolation.confine import run_confined
from ..cache import Cache
from ..request import BuildRequest
from .compilers import Toolchain

_TIMEOUT_SECONDS = 900
LOG = "log.txt"


class Interrupted(Exception):
    """The build was cancelled, or passed a limit. It says nothing lasting of the source, and is never cached."""


@dataclass(frozen=True)
class BuildStep:
    """One confined command, or its cached result."""

    ok: bool
    log: str
    folder: Path
    cached: bool = False

    def product(self, name: str) -> Path:
        """A file that the command wrote. Under a candidate's flags, it could have left a link to anything."""
        path = self.folder / name
        if not _is_plain_file(path):
            raise Interrupted(f"error: the build did not produce {name}")
        return path


@dataclass(frozen=True)
class BuildJob:
    toolchain: Toolchain
    cache: Cache
    folder: Path
    """Readable by every command of the job. Each command can write only a subfolder of its own."""
    cancel: threading.Event | None = None

    def new_folder(self, files: Mapping[str, str] | None = None) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(0o755)
        for name, text in (files or {}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return folder

    def run(self, script: str, folder: Path, env: Mapping[str, str] | None = None) -> BuildStep:
        """Runs a shell script in `folder`. C++ names in its output are demangled."""
        self.check_cancel()
        finished = run_confined(
            ["/bin/sh", "-c", f"({script}) >.output 2>&1; status=$?; head -c 1000000 .output | c++filt; exit $status"],
            scratch=folder,
            readable=[self.folder],
            env={**self.toolchain.env, **(env or {})},
            timeout=_TIMEOUT_SECONDS,
            cancel=self.cancel,
        )
        self.check_cancel()
        if finished.timed_out:
            raise Interrupted(f"error: the build took more than {_TIMEOUT_SECONDS} seconds")
        if finished.limit:
            raise Interrupted(f"error: the build passed the sandbox's limit on {finished.limit}")
        log = re.sub(rf"{re.escape(str(self.folder))}/\w+/(src/)?", "", finished.output)
        if finished.returncode != 0:
            _raise_machine_fault(finished.returncode, log)
        return BuildStep(finished.returncode == 0, log, folder)

    def cached(self, key: str | None, script: str, files: Mapping[str, str], products: Sequence[str]) -> BuildStep:
        """Runs the script beside these files, unless its products are in the cache. A key of None is never kept."""
        if key and (found := self.lookup(key)):
            return found
        step = self.run(script, self.new_folder(files))
        if key and step.ok:
            self.keep(key, step, products)
        return step

    def shared(self, key: str, script: str, files: Mapping[str, str], products: Sequence[str]) -> BuildStep:
        """Like `cached`, for something costly that many builds want at once. One builds it, and the rest wait."""
        if found := self.lookup(key):
            return found
        with self.cache.building(key, self.check_cancel):
            return self.cached(key, script, files, products)

    def lookup(self, key: str) -> BuildStep | None:
        folder = self.new_folder()
        if not self.cache.fetch(key, folder):
            return None
        return BuildStep(True, (folder / LOG).read_text(encoding="utf-8"), folder, cached=True)

    def keep(self, key: str, step: BuildStep, products: Sequence[str]) -> None:
        self.cache.publish(key, [self.new_folder({LOG: step.log}) / LOG, *map(step.product, products)])

    def check_cancel(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise Interrupted("error: the build was cancelled")


def command(*words: str | Path) -> str:
    return shlex.join(map(str, words))


def include_flags(request: BuildRequest, sources: Path | str) -> list[str]:
    return [f"-I{Path(sources, path.strip())}" for path in request.include_paths]


def _is_plain_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def _raise_machine_fault(returncode: int | None, log: str) -> None:
    """Lines that quote source start with a space or a line number, so a candidate's text is not mistaken for these."""
    if re.search(r"^\S.*: No space left on device'?$", log, re.MULTILINE):
        raise ToolchainError("The disk that holds the build cache is full. Free some space, or move KERNELLOOP_CACHE.")
    if re.search(r"^\S+: fatal error: Killed signal|^Killed$|died due to signal 9", log, re.MULTILINE) or (
        returncode is None or returncode < 0 or returncode == 137
    ):
        raise ToolchainError("The compiler was killed, probably for lack of memory.")
    if missing := re.search(r"^/bin/sh: (?:\w+ )?\d+: (nm|objcopy|c\+\+filt): (command )?not found", log, re.MULTILINE):
        raise ToolchainError(f"`{missing[1]}` is missing. Install binutils (`apt install binutils`).")
    if "unsupported GNU version" in log:
        raise ToolchainError("This nvcc does not support this g++. Install an older g++ and name it in CC and CXX.")
