"""Private user, process, network and IPC namespaces. Most containers do not allow them."""

import fcntl
import os
import re
import signal
import socket
import struct
import sys
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

from . import libc
from .policy import Policy, devices_of

_MOUNT, _IPC, _USER, _PID, _NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NOSUID_NODEV_NOEXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2 | 4 | 8, 32, 4096, 16384
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_SHARED_MEMORY = "/dev/shm"


def enter() -> int:
    """Later children start inside the namespaces. Returns their init, whose death ends them all."""
    user, group = os.getuid(), os.getgid()
    libc.call("unshare", _USER | _PID | _NET | _IPC)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    if init := os.fork():
        return init
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        signal.pause()


def mount_own_folders(policy: Policy, *, seal_proc: bool) -> list[str]:
    """Returns those that may be written to."""
    libc.call("unshare", _MOUNT)
    libc.call("mount", b"proc", b"/proc", b"proc", _NOSUID_NODEV_NOEXEC, None)
    if seal_proc:
        _seal_proc()
    # The driver writes to /proc/self, in child processes too.
    writable = ["/proc"] if policy.gpu else []
    # Where TMPDIR or the cache is in /dev/shm, one of its own would hide them.
    if any(Path(path).is_relative_to(_SHARED_MEMORY) for path in (policy.scratch, *policy.readable)):
        return writable
    libc.call("mount", b"tmpfs", _SHARED_MEMORY.encode(), b"tmpfs", 0, b"size=256m")
    return [*writable, _SHARED_MEMORY]


def _seal_proc() -> None:
    """Makes all of /proc read-only, but for the folders of the sandbox's own processes."""
    for entry in Path("/proc").iterdir():
        if not entry.name.isdigit() and not entry.is_symlink():
            libc.call("mount", bytes(entry), bytes(entry), None, _BIND | _RECURSIVE, None)
            libc.call("mount", None, bytes(entry), None, _BIND | _REMOUNT | _READ_ONLY | _NOSUID_NODEV_NOEXEC, None)


def enter_private_root(policy: Policy, *, read_only: bool) -> None:
    """Switches to a root that holds only what the policy allows, with a loopback of its own.

    `read_only` stands in for Landlock.
    """
    root = Path(policy.scratch, ".root")
    root.mkdir(exist_ok=True)
    libc.call("mount", b"tmpfs", bytes(root), b"tmpfs", 0, b"size=1m")
    for path in sorted(map(Path, policy.readable)):
        if not _inside(root, path).exists():
            _show(path, root, _RECURSIVE)
    if read_only:
        for mount in _mounts_under(root):
            # A flag that the outer namespace has set cannot be cleared, so each is named again.
            flags = os.statvfs(mount).f_flag & _NOSUID_NODEV_NOEXEC
            libc.call("mount", None, bytes(mount), None, _BIND | _REMOUNT | _READ_ONLY | flags, None)
    for path in [*devices_of(policy), *set(policy.writable) - {"/proc"}] if read_only else ["/dev"]:
        _show(Path(path), root, _RECURSIVE)
    _show(Path(policy.scratch), root, 0)
    named = [*Path("/").iterdir(), *Path("/dev").iterdir(), *Path(sys.executable).parents, Path(sys.base_prefix)]
    for link in filter(Path.is_symlink, [*named, *Path(sys.base_prefix).parents]):
        with suppress(OSError):
            _inside(root, link).symlink_to(link.readlink())
    if read_only:
        libc.call("mount", None, bytes(root), None, _BIND | _REMOUNT | _READ_ONLY, None)
    os.chroot(root)
    with socket.socket() as any_socket, suppress(OSError):  # gVisor's is up already, and cannot be set.
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _inside(root: Path, path: Path) -> Path:
    return root.joinpath(*path.parts[1:])


def _show(path: Path, root: Path, flags: int) -> None:
    inside = _inside(root, path)
    if path.exists():
        if not inside.exists():
            (inside if path.is_dir() else inside.parent).mkdir(parents=True, exist_ok=True)
            if not path.is_dir():
                inside.touch()
        libc.call("mount", bytes(path), bytes(inside), None, _BIND | flags, None)


def _mounts_under(root: Path) -> list[Path]:
    """Those that can be reached, but for /proc, which is sealed entry by entry."""
    escaped = [line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    places = (re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), place) for place in escaped)
    mounts = {Path(os.fsdecode(place)) for place in places} - {root / "proc"}
    return [mount for mount in mounts if root in mount.parents and os.access(mount, os.F_OK)]


def available(*, walls: bool = False) -> bool:
    """Whether namespaces work here, found by trying them in a child. Call it from a process with one thread."""
    with tempfile.TemporaryDirectory() if walls else nullcontext("/") as scratch:
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        failed = True
        try:
            init = enter()
            if not (inner := os.fork()):
                policy = Policy(scratch, ["/proc", "/sys", sys.prefix], {})
                mount_own_folders(policy, seal_proc=walls)
                if walls:
                    enter_private_root(policy, read_only=True)
                os._exit(0)
            failed = os.waitpid(inner, 0)[1] != 0
            os.kill(init, signal.SIGKILL)
            os.waitpid(init, 0)
        finally:
            os._exit(failed)
