"""Which layers of isolation this machine offers."""

import subprocess
import sys
from functools import cache

from kernelloop.settings import use_namespaces

from . import landlock, namespaces, seccomp
from .policy import clean_env

BASE_LAYERS = {
    "landlock": "needs Linux 5.13 or later, with `landlock` in the kernel's `lsm=` list",
    "seccomp": "needs libseccomp (Debian and Ubuntu: `apt install libseccomp2`)",
}


@cache
def active_layers() -> list[str]:
    if sys.platform != "linux":
        return []
    probe = subprocess.run([sys.executable, "-P", "-m", __name__], env=clean_env(), capture_output=True, text=True)
    # Leaving the extra layer out shows what the base layer does alone, as in a container.
    left_out = set() if use_namespaces() else {"namespaces"}
    return [layer for layer in probe.stdout.split() if layer not in left_out]


def missing_base_layers() -> list[str]:
    return [layer for layer in BASE_LAYERS if layer not in active_layers()]


if __name__ == "__main__":
    found = {"landlock": landlock.abi_version(), "seccomp": seccomp.available(), "namespaces": namespaces.available()}
    print(*(layer for layer, works in found.items() if works), "limits")
