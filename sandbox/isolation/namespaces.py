"""Private user, process, network and IPC namespaces. An extra layer: most containers do not allow them."""

import fcntl
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from . import libc
from .policy import Policy

_MOUNT, _IPC, _USER, _PID, _NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NOSUID_NODEV_NOEXEC, _REMOUNT, _BIND, _RECURSIVE = 1, 2 | 4 | 8, 32, 4096, 16384
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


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


def mount_own_folders() -> None:
    libc.call("unshare", _MOUNT)
    libc.call("mount", b"proc", b"/proc", b"proc", _NOSUID_NODEV_NOEXEC, None)
    libc.call("mount", b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=256m")


def seal_proc() -> None:
    """Makes all of /proc read-only, but for the folders of the sandbox's own processes."""
    for entry in Path("/proc").iterdir():
        if not entry.name.isdigit() and not entry.is_symlink():
            libc.call("mount", bytes(entry), bytes(entry), None, _BIND | _RECURSIVE, None)
            libc.call("mount", None, bytes(entry), None, _BIND | _REMOUNT | _READ_ONLY | _NOSUID_NODEV_NOEXEC, None)


def wall_in(policy: Policy) -> None:
    """Leaves nothing to connect to: a root that holds only what the policy allows, and a loopback of its own."""
    root = Path(policy.scratch, "root")
    root.mkdir()
    libc.call("mount", b"tmpfs", bytes(root), b"tmpfs", 0, b"size=1m")
    for path in sorted(map(Path, [*policy.readable, "/dev", policy.scratch])):
        _show(path, root, 0 if path == Path(policy.scratch) else _RECURSIVE)
    interpreter = Path(sys.executable)
    named = [*Path("/").iterdir(), *interpreter.parents, Path(sys.base_prefix), *Path(sys.base_prefix).parents]
    for link in filter(Path.is_symlink, named):
        with suppress(OSError):
            root.joinpath(*link.parts[1:]).symlink_to(link.readlink())
    os.chroot(root)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _show(path: Path, root: Path, flags: int) -> None:
    inside = root.joinpath(*path.parts[1:])
    if path.exists() and not inside.exists():
        (inside if path.is_dir() else inside.parent).mkdir(parents=True, exist_ok=True)
        if not path.is_dir():
            inside.touch()
        libc.call("mount", bytes(path), bytes(inside), None, _BIND | flags, None)


def available() -> bool:
    """Tries it all in a child. Call it from a process with one thread."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    failed = True
    try:
        init = enter()
        if not (inner := os.fork()):
            mount_own_folders()
            os._exit(0)
        failed = os.waitpid(inner, 0)[1] != 0
        os.kill(init, signal.SIGKILL)
        os.waitpid(init, 0)
    finally:
        os._exit(failed)
