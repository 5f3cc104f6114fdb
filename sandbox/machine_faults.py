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
    """In the words of a shell, of ninja or of a compiler's driver."""
    return bool(_KILLED_TOOL.search(text))


def has_room(folder: Path | str, byte_count: int = 2**20) -> bool:
    """By trying, since a quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, byte_count)
    except OSError:
        return False
    return True
