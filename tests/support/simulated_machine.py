"""`python simulated_machine.py TRAIT... -- COMMAND...` runs the command as if on a machine with those traits.

no-landlock, no-namespaces    the kernel refuses those calls, as gVisor and Docker do
landlock-1                    no file can move to another folder, as under Linux 5.13 to 5.18
small:MEGABYTES:FOLDER        the folder is a disk of that size
"""

import errno
import os
import struct
import sys
from pathlib import Path

from kernelloop.sandbox.isolation import libc


def on_machine(*traits):
    return [sys.executable, "-P", __file__, *traits, "--"]


def refuse(call, number):
    import pyseccomp

    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.add_rule(pyseccomp.ERRNO(number), call)
    rules.load()


def first_landlock():
    rights = 2**13 - 1
    ruleset = libc.call("syscall", 444, struct.pack("Q", rights), 8, 0)
    libc.call("syscall", 445, ruleset, 1, struct.pack("=Qi", rights, os.open("/", os.O_PATH)), 0)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.call("syscall", 446, ruleset, 0)


def small_disk(megabytes, folder):
    """It is mounted in a namespace of this process's own, and goes with it."""
    user, group = os.getuid(), os.getgid()
    libc.call("unshare", 0x10000000 | 0x20000)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    Path(folder).mkdir(exist_ok=True)
    libc.call("mount", b"tmpfs", folder.encode(), b"tmpfs", 0, f"size={megabytes}m".encode())


TRAITS = {
    "no-landlock": lambda: refuse("landlock_create_ruleset", errno.ENOSYS),
    "no-namespaces": lambda: refuse("unshare", errno.EPERM),
    "landlock-1": first_landlock,
    "small": small_disk,
}

if __name__ == "__main__":
    end = sys.argv.index("--")
    for name, *values in (trait.split(":", 2) for trait in sys.argv[1:end]):
        TRAITS[name](*values)
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
