"""Private user, process, network and IPC namespaces. An extra layer: most containers do not allow them."""

import os
import signal
from pathlib import Path

from . import libc

_MOUNT, _IPC, _USER, _PID, _NET = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NOSUID_NODEV_NOEXEC, _REMOUNT, _BIND = 1, 2 | 4 | 8, 32, 4096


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


def mount_own_proc() -> None:
    libc.call("unshare", _MOUNT)
    libc.call("mount", b"proc", b"/proc", b"proc", _NOSUID_NODEV_NOEXEC, None)


def seal_proc() -> None:
    """Makes all of /proc read-only, but for the folders of the sandbox's own processes."""
    for entry in Path("/proc").iterdir():
        if not entry.name.isdigit() and not entry.is_symlink():
            libc.call("mount", bytes(entry), bytes(entry), None, _BIND, None)
            libc.call("mount", None, bytes(entry), None, _BIND | _REMOUNT | _READ_ONLY | _NOSUID_NODEV_NOEXEC, None)


def available() -> bool:
    """Tries it all in a child. Call it from a process with one thread."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    failed = True
    try:
        init = enter()
        if not (inner := os.fork()):
            mount_own_proc()
            os._exit(0)
        failed = os.waitpid(inner, 0)[1] != 0
        os.kill(init, signal.SIGKILL)
        os.waitpid(init, 0)
    finally:
        os._exit(failed)
