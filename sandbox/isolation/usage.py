"""Measures what a confined process and its children use, against their limits."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .policy import GIB, Policy

_DISK_POLL_SECONDS = 2.0
_FULL_BYTES = 2**20
_RESIDENT = re.compile(r"^(VmRSS|RssFile):\s+(\d+)", re.MULTILINE)
_MEMORY_ALONE = ("/memfd:", "/dev/zero", "/dev/shm/", "/SYSV", "[")
_JUDGES_BUFFER = "/memfd:arena"


class Usage:
    def __init__(self, policy: Policy, group: int) -> None:
        self._policy = policy
        self._group = group
        self._files_counted_at = time.monotonic()
        self._not_its_own = 0
        self.met_full_disk = False
        """Whether the disk was seen full, and not by their doing."""

    def passed_limit(self) -> str | None:
        return self._passed_process_limit() or self._passed_disk_limit()

    def passed_limit_at_end(self, peak_bytes: int | None) -> str | None:
        """`peak_bytes` is given for a process that was killed. The kernel may have been quicker than our poll."""
        if peak_bytes and peak_bytes - self._not_its_own > self._policy.memory_bytes:
            return self._memory_limit
        return self._passed_disk_limit()

    @property
    def _memory_limit(self) -> str:
        return f"{self._policy.memory_bytes / GIB:.3g} GiB of memory"

    def _passed_process_limit(self) -> str | None:
        resident = {}
        for name in os.listdir("/proc"):  # noqa: PTH208
            with suppress(OSError):
                if name.isdigit() and os.getpgid(int(name)) == self._group:
                    found = dict(_RESIDENT.findall(Path(f"/proc/{name}/status").read_text(errors="replace")))
                    resident[int(name)] = 1024 * (int(found.get("VmRSS", 0)) - int(found.get("RssFile", 0)))
        if len(resident) > self._policy.processes:
            return f"{self._policy.processes} processes"
        # That count is quick, and too high: it has a shared page once for each process.
        if sum(resident.values()) > self._policy.memory_bytes:
            own = {process: _own_bytes(process, at_most) for process, at_most in resident.items()}
            self._not_its_own = resident.get(self._group, 0) - own.get(self._group, 0)
            if sum(own.values()) > self._policy.memory_bytes:
                return self._memory_limit
        return None

    def _passed_disk_limit(self) -> str | None:
        allowed, scratch = self._policy.disk_bytes, self._policy.scratch
        with suppress(OSError):
            disk = os.statvfs(scratch)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BYTES:
                half = disk.f_blocks * disk.f_frsize // 2
                if self._policy.answers_for_disk and _disk_use(scratch) > half:
                    return f"half of the disk that holds its folder ({half / GIB:.3g} GiB of files)"
                self.met_full_disk = True
        if allowed is not None and time.monotonic() - self._files_counted_at >= _DISK_POLL_SECONDS:
            self._files_counted_at = time.monotonic()
            if _disk_use(scratch) > allowed:
                return f"{allowed / GIB:.3g} GiB of files"
        return None


def _own_bytes(process: int, at_most: int) -> int:
    """Its share of each page, without libraries, other files, and the buffer that the judge passes tensors in."""
    import psutil

    try:
        mappings = psutil.Process(process).memory_maps()
    except psutil.NoSuchProcess:
        return 0
    except (psutil.Error, OSError):
        return at_most
    return sum(
        each.pss if each.path.startswith(_MEMORY_ALONE) else min(each.pss, each.anonymous)
        for each in mappings
        if not each.path.startswith(_JUDGES_BUFFER)
    )


def _disk_use(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += max(Path(parent, name).lstat().st_blocks * 512, 4096)
    return total
