"""Which layers of isolation this machine offers."""

import subprocess
import sys
from functools import cache

from kernelloop.errors import Refused
from kernelloop.settings import allows_unconfined, use_namespaces

from . import landlock, namespaces, seccomp
from .policy import clean_env

BASE_LAYERS = {
    "landlock": "needs Linux 5.13 with `landlock` in the kernel's `lsm=` list, or else unprivileged user namespaces",
    "seccomp": "needs libseccomp (Debian and Ubuntu: `apt install libseccomp2`)",
}


@cache
def active_layers() -> list[str]:
    if sys.platform != "linux":
        return []
    probe = subprocess.run([sys.executable, "-P", "-m", __name__], env=clean_env(), capture_output=True, text=True)
    # Leaving the extra layer out shows what the base layer does alone, as in a container.
    left_out = set() if use_namespaces() else {"namespaces", "mounts"}
    return [layer for layer in probe.stdout.split() if layer not in left_out]


def missing_base_layers() -> list[str]:
    """The base layers that this machine lacks. `mounts` counts in place of Landlock."""
    active = {"landlock" if layer == "mounts" else layer for layer in active_layers()}
    return [layer for layer in BASE_LAYERS if layer not in active]


def require_confined_files(source: str) -> None:
    """Raises unless files can be confined.

    Call it before running code that the user may not have read. `source` says whose, such as `a model`.
    """
    if sys.platform == "linux" and "landlock" in missing_base_layers() and not allows_unconfined():
        raise Refused(
            f"Code from {source} could read and write your files here: this machine has neither Landlock nor user "
            "namespaces. If it holds nothing of value, set KERNELLOOP_ALLOW_UNCONFINED=1.",
            "no_sandbox",
        )


if __name__ == "__main__":
    found = {"landlock": landlock.abi_version(), "seccomp": seccomp.available(), "namespaces": namespaces.available()}
    found["mounts"] = found["namespaces"] and not found["landlock"] and namespaces.available(walls=True)
    print(*(layer for layer, works in found.items() if works), "limits")
