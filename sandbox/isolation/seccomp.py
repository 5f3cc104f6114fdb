"""Refuses the system calls that would reach past the sandbox. Needs no privilege."""

import errno
import fcntl
import os
import socket
from contextlib import suppress

from ..machine_faults import OUTSIDE_SIGNALS

_REFUSED = {
    "read or steer another process": "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp",
    "slow another process": "setpriority ioprio_set sched_setattr sched_setparam",
    "do I/O that this filter does not see": "io_uring_setup io_uring_enter io_uring_register",
    "change what the process sees of the machine": "mount umount2 pivot_root chroot unshare setns open_by_handle_at",
    "read the user's keyring": "keyctl add_key request_key",
    "widen the kernel's attack surface": "bpf perf_event_open userfaultfd",
    "shorten a file, which older Landlock allows": "truncate",
}
_REFUSED_UNLESS_CONTAINED = {
    "reach a server, even by a Unix socket's path": "connect",
    "leave memory behind, or read that of others": "shmget shmat msgget msgsnd msgrcv semget mq_open",
}
# These succeed and do nothing: compilers and ninja call them, and would stop on an error.
_IGNORED = {
    "leave the process group, by which we freeze, count and kill": "setsid setpgid",
    "alter a file's metadata, which Landlock allows": (
        "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes utimensat futimesat "
        "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat"
    ),
}
_SOCKET_TYPE_MASK = 0xF
_INT_MASK = 0xFFFFFFFF
_F_SETOWN_EX = 15


def available() -> bool:
    try:
        import pyseccomp  # noqa: F401
    except (ImportError, OSError, RuntimeError):
        return False
    return True


def restrict(*, signals_are_contained: bool, sockets_are_contained: bool) -> None:
    import pyseccomp as lib

    rules = lib.SyscallFilter(lib.ALLOW)
    refuse = lib.ERRNO(errno.EPERM)

    def add(action: int, names: str, *conditions: lib.Arg) -> None:
        for name in names.split():
            # An older libseccomp, or another architecture, may not have the call.
            if lib.resolve_syscall(lib.Arch.NATIVE, name) != -1:
                with suppress(FileExistsError):
                    rules.add_rule(action, name, *conditions)

    add(refuse, " ".join(_REFUSED.values()))
    add(lib.ERRNO(0), " ".join(_IGNORED.values()))
    if sockets_are_contained:
        # Some later families, such as a virtual machine's, pass a network namespace.
        add(refuse, "socket", lib.Arg(0, lib.GT, socket.AF_NETLINK))
    else:
        add(refuse, " ".join(_REFUSED_UNLESS_CONTAINED.values()))
        # The CUDA driver needs Unix sockets. A datagram one could send without connecting.
        add(refuse, "socket", lib.Arg(0, lib.NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            add(refuse, "socket socketpair", lib.Arg(1, lib.MASKED_EQ, _SOCKET_TYPE_MASK, kind))
    add(refuse, "prlimit64", lib.Arg(0, lib.NE, 0))
    # Ending itself with one of these gives SIGSYS instead. So they can only have come from outside.
    own = os.getpid()
    for number in OUTSIDE_SIGNALS:
        for target in (own, 0, -own, -1) if signals_are_contained else (own,):
            is_target = lib.Arg(0, lib.MASKED_EQ, _INT_MASK, target & _INT_MASK)
            add(lib.TRAP, "kill tkill rt_sigqueueinfo", is_target, lib.Arg(1, lib.MASKED_EQ, _INT_MASK, number))
            add(lib.TRAP, "tgkill rt_tgsigqueueinfo", is_target, lib.Arg(2, lib.MASKED_EQ, _INT_MASK, number))
    add(refuse, "pidfd_send_signal")
    if not signals_are_contained:
        add(refuse, "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", lib.Arg(0, lib.NE, own))
        for command in (fcntl.F_SETOWN, _F_SETOWN_EX):
            add(refuse, "fcntl", lib.Arg(1, lib.MASKED_EQ, _INT_MASK, command))
    rules.load()
