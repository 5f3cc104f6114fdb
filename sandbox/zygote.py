"""The fork parent of judges and runners: `python -m ...zygote FD FOLDER [MODULE...]`.

It imports torch once. It runs no tensor operation and never starts CUDA, or its children would hang or lose the
GPU. It sees no seed, input or candidate, so neither does a fork of it.
"""

import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from typing import Any, NoReturn

from .ipc.channel import Channel, ChannelClosed
from .isolation import seccomp
from .isolation.policy import Policy
from .isolation.supervisor import leave_fork_parent, supervise

_ROLES = {role: f"{__package__}.{role}.main" for role in ("judge", "runner")}


def main() -> None:
    descriptor, folder, *preloads = sys.argv[1:]
    worker = Channel.from_descriptor(int(descriptor))
    gc.disable()  # Imports leave little garbage, and to look for it takes a sixth of their time.
    for name in _ROLES.values():
        importlib.import_module(name)
    for name in ("torch.utils.cpp_extension", *preloads):
        with suppress(ImportError):
            importlib.import_module(name)
    if "triton" in preloads and not os.environ.get("TRITON_INTERPRET"):
        _fingerprint_triton()
    seccomp.available()
    # Or each child's first collection would copy every page of torch's objects.
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ChannelClosed):
        worker.send({})
        while True:
            request = worker.receive()
            descriptors = worker.take_descriptors()
            if os.fork() == 0:
                worker.close()
                _become(request, *descriptors)
            for passed in descriptors:
                os.close(passed)
    if folder:
        # The worker is gone, perhaps killed before it could clean up.
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _fingerprint_triton() -> None:
    """Has Triton hash its own 500 MB now, as it does before its first kernel.

    Otherwise each runner would do that again.
    """
    with suppress(ImportError, AttributeError):
        importlib.import_module("triton.runtime.cache").triton_key()


def _become(request: dict[str, Any], control: int, output: int, channel: int, turns: int) -> NoReturn:
    def payload() -> None:
        tempfile.tempdir, sys.argv[1:] = None, []  # A problem may parse its arguments on import.
        if command := request["wrapper"]:
            os.set_inheritable(channel, True)
            os.execvp(command[0], [*command, sys.executable, "-P", "-m", _ROLES["runner"], str(channel)])
        role: str = request["role"]
        importlib.import_module(_ROLES.get(role, role)).serve(Channel.from_descriptor(channel))

    try:
        leave_fork_parent(output)
        policy = Policy.from_json(request["policy"])
        supervise(policy, request["layers"], socket.socket(fileno=control), socket.socket(fileno=turns), payload)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
