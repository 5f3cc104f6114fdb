"""Tells a fault of the machine from one of the code that met it."""

import os
import re
import signal
import tempfile
from pathlib import Path

from kernelloop.errors import InfraError

OUTSIDE_SIGNALS = (
    *(signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
"""What people, schedulers and the kernel end a process with. Confined code cannot send these to itself."""

OUT_OF_MEMORY, NO_SPACE, TOOL_KILLED = "out_of_memory", "no_space", "tool_killed"
"""The codes of failures that the machine may have caused."""
LOW_MEMORY = "low_memory"
"""The code of the warning that a check was weaker, or left out, for want of memory."""

_NO_MEMORY = re.compile(r"out.of.memory|ALLOC_FAILED|cudaErrorMemoryAllocation", re.IGNORECASE)
_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|No usable temporary directory")
_SIGNAL_NAMES = "Killed|Terminated|Hangup|Interrupt|Quit|User defined signal [12]"
_SIGNAL_NUMBERS = "|".join(str(int(number)) for number in OUTSIDE_SIGNALS)
_EXIT_CODES = "|".join(str(128 + number) for number in OUTSIDE_SIGNALS)
_KILLED_TOOL = re.compile(
    rf"error: (?:{_SIGNAL_NAMES}) signal terminated program"
    rf"|(?:terminated with|died due to) signal (?:{_SIGNAL_NUMBERS})\b"
    rf"|^(?:{_SIGNAL_NAMES})$|: +\d+ (?:{_SIGNAL_NAMES})\b|unable to execute command: (?:{_SIGNAL_NAMES})"
    rf"|^FAILED: \[code=(?:{_EXIT_CODES})\]|build stopped: interrupted|Terminate signal|Interrupt signal"
    r"|died with <Signals.SIG(?:KILL|TERM|HUP|INT)|Ninja is required to load"  # We have seen that it is there.
    r"|virtual memory exhausted|out of memory allocating|fork: Resource temporarily unavailable|Cannot fork",
    re.MULTILINE,
)


class Killed(InfraError):
    code = "killed"


class DiskFull(InfraError):
    code = "disk_full"

    def __init__(self, variable: str) -> None:
        super().__init__(f"The disk that holds {variable} is full. Free some space, or set {variable} to another.")


def tells_of_full_disk(text: str) -> bool:
    return bool(_FULL_DISK.search(text))


def tells_of_killed_tool(text: str) -> bool:
    """Whether a shell, ninja or a compiler's driver says in this text that a tool was killed."""
    return bool(_KILLED_TOOL.search(text))


def code_of_words(text: str) -> str | None:
    """The code of the machine's fault that this text names, if any.

    Drivers, libraries and tools report these only as text.
    """
    kinds = {NO_SPACE: _FULL_DISK, TOOL_KILLED: _KILLED_TOOL, OUT_OF_MEMORY: _NO_MEMORY}
    return next((code for code, words in kinds.items() if words.search(text)), None)


def code_of_error(error: BaseException) -> str | None:
    """The same for an exception: by its message and its cause's, and never by the source that a traceback quotes."""
    errors = [each for each in (error, error.__cause__) if each is not None]
    return code_of_words("\n".join(f"{type(each).__name__}:\n{_message(each)}" for each in errors))


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def has_room(folder: Path | str, byte_count: int = 2**20) -> bool:
    """Whether this many bytes can be written there. It tries, since a quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, byte_count)
    except OSError:
        return False
    return True
