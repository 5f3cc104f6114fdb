"""The system calls that Python's `os` lacks."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC = 1


def call(name: str, *args: int | bytes | None) -> int:
    result = getattr(_libc, name)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def memory_file(name: str) -> int:
    """Calls `memfd_create`. conda's Python is built against an old glibc, and lacks `os.memfd_create`."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC)


def drop_capabilities() -> None:
    """Drops all capabilities. With `no_new_privs`, not even root gets them back on `exec`."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    call("capset", bytes((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)), bytes(24))
