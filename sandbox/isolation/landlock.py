"""Limits which files a process can open, and which processes it can reach. Needs no privilege."""

import os
import stat
import struct

from . import libc
from .policy import Policy, devices_of

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK, _TRUNCATE, _IOCTL_DEV = 1 << 6, 1 << 11, 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_DEVICE = _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_RIGHTS_KNOWN_TO_ABI = {1: 13, 2: 14, 3: 15, 4: 15}
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
SCOPED_ABI = 6
"""From this version on, Landlock also keeps signals inside the sandbox."""


def abi_version() -> int:
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(policy: Policy) -> None:
    abi = abi_version()
    handled = (1 << _RIGHTS_KNOWN_TO_ABI.get(abi, 16)) - 1
    attributes = struct.pack("QQQ", handled, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= SCOPED_ABI else 0)
    ruleset = libc.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)

    devices = devices_of(policy)
    if policy.gpu:
        # The driver names its threads through /proc/self. The descriptor stays open, which pins that folder's inode.
        os.open("/proc/self", os.O_PATH)
        devices.append("/proc/self")
    rules = dict.fromkeys(policy.listable, _READ_DIR) | dict.fromkeys(policy.readable, _READ)
    rules |= dict.fromkeys(devices, _DEVICE)
    rules |= dict.fromkeys([policy.scratch, *policy.writable], handled & ~(_MAKE_CHAR | _MAKE_BLOCK))
    for path, rights in rules.items():
        _allow(ruleset, path, rights & handled)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    if not stat.S_ISDIR(os.fstat(target).st_mode):
        rights &= _FILE_RIGHTS
    libc.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0)
    os.close(target)
