"""The folders and confined commands of one build."""

import re
import shlex
import stat
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelloop.errors import ToolchainError
from kernelloop.settings import CACHE_VARIABLE

from ...isolation.confine import run_confined
from ...isolation.handle import Finished
from ...machine_faults import OUTSIDE_SIGNALS, DiskFull, Killed, tells_of_full_disk, tells_of_killed_tool
from ..cache import Cache
from ..request import BuildRequest
from .compilers import Toolchain, digest_headers, digest_of

_TIMEOUT_SECONDS = 900
_LOG_CHARACTERS = 1_000_000
# Through pipes, since a full disk could hold no word of itself. sh has no `pipefail`, so the status takes a pipe too.
_DEMANGLED = (
    'exec 3>&1; status=$({ { (eval "$1") 2>&1 3>&- 4>&-; echo $? >&4; } | c++filt >&3; } 4>&1) && exit ${status:-137}'
)
_ABOUT_THE_SOURCE = re.compile(r"^(?:\s.*|\S+(?::\d+:(?:\d+:)?|\(\d+\):) (?:error|warning|note)\b.*)", re.MULTILINE)
_A_CAUSE = re.compile(r"error|fatal|not found|cannot|denied", re.IGNORECASE)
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

    def artifact(self, name: str) -> Path:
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

    @cached_property
    def added_headers(self) -> str:
        """A digest of the owner's header folders, as they are now."""
        return digest_of([digest_headers(folder) for folder in self.toolchain.header_folders])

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
            ["/bin/sh", "-c", _DEMANGLED, "/bin/sh", script],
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
        log = re.sub(rf"{re.escape(str(self.folder))}/\w+/(src/)?", "", finished.output[:_LOG_CHARACTERS])
        if finished.returncode != 0:
            _raise_machine_fault(finished, log)
        return BuildStep(finished.returncode == 0, log, folder)

    def cached(self, key: str | None, script: str, files: Mapping[str, str], artifacts: Sequence[str]) -> BuildStep:
        """Runs the script beside these files, unless its artifacts are in the cache. A key of None is never kept."""
        if key and (found := self.lookup(key)):
            return found
        step = self.run(script, self.new_folder(files))
        if key and step.ok:
            self.keep(key, step, artifacts)
        return step

    def shared(self, key: str, script: str, files: Mapping[str, str], artifacts: Sequence[str]) -> BuildStep:
        """Like `cached`, for something costly that many builds want at once. One builds it, and the rest wait."""
        if found := self.lookup(key):
            return found
        with self.cache.building(key, self.check_cancel):
            return self.cached(key, script, files, artifacts)

    def lookup(self, key: str) -> BuildStep | None:
        folder = self.new_folder()
        if not self.cache.fetch(key, folder):
            return None
        return BuildStep(True, (folder / LOG).read_text(encoding="utf-8"), folder, cached=True)

    def keep(self, key: str, step: BuildStep, artifacts: Sequence[str]) -> None:
        self.cache.publish(key, [self.new_folder({LOG: step.log}) / LOG, *map(step.artifact, artifacts)])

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


def _raise_machine_fault(finished: Finished, log: str) -> None:
    """Raises if a failed command was the machine's fault.

    It counts against the source only if a tool names a cause, and no tool names the machine.
    """
    of_tools = _ABOUT_THE_SOURCE.sub("", log)
    if tells_of_full_disk(of_tools) or finished.met_full_disk:
        raise DiskFull(CACHE_VARIABLE)
    passed_on = (finished.returncode or 0) - 128 in OUTSIDE_SIGNALS
    if finished.was_killed or passed_on or tells_of_killed_tool(of_tools) or not _A_CAUSE.search(log):
        raise Killed(f"A compiler or linker was killed, by a signal or for want of memory.\n{log[-300:]}".strip())
    if missing := re.search(r"^/bin/sh: (?:\w+ )?\d+: (nm|objcopy|c\+\+filt): (command )?not found", log, re.MULTILINE):
        raise ToolchainError(f"`{missing[1]}` is missing. Install binutils (`apt install binutils`).")
    if "unsupported GNU version" in log:
        raise ToolchainError("This nvcc does not support this g++. Install an older g++ and name it in CC and CXX.")
