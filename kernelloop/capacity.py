"""How much of the machine this process may use. A container's limits change neither its core count nor its memory."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SELF = Path("/proc/self")


def usable_memory() -> int:
    """The bytes that this process may use, within its cgroup's limit."""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_quota() or 2**63)


def usable_cores() -> int:
    """The cores that this process may use.

    A quota is rounded down, since threads that outrun it are all paused together.
    """
    return max(math.floor(min(len(os.sched_getaffinity(0)), cpu_quota() or math.inf)), 1)


def memory_quota() -> int | None:
    limits = [*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes")]
    return min((int(limit) for (limit,) in limits if limit.isdecimal()), default=None)


def cpu_quota() -> float | None:
    """In cores."""
    limits = [*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((int(quota) / int(period) for quota, period in limits if quota.isdecimal()), default=None)


def _settings(controller: str, *files: str) -> Iterator[list[str]]:
    """The words of these files, in our control group and in each one above it."""
    for folder in _groups(controller):
        with suppress(OSError):
            yield [word for name in files for word in (folder / name).read_text().split()]


def _groups(controller: str) -> Iterator[Path]:
    """Under both versions of cgroups. Version 2 names no controller."""
    with suppress(OSError):
        memberships = [line.split(":", 2) for line in (_SELF / "cgroup").read_text().splitlines()]
        own = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
        for mount in (_SELF / "mountinfo").read_text().splitlines():
            _, _, _, root, place, *_, kind, _, options = mount.split(" ")
            name = "" if kind == "cgroup2" else controller
            if name in own and (kind == "cgroup2" or (kind == "cgroup" and controller in options.split(","))):
                inside = own[name].relative_to(root) if own[name].is_relative_to(root) else Path()
                yield from (place / level for level in (inside, *inside.parents))
