"""The fork parent of judges and runners: `python -m ...zygote FD`.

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


def main() -> None:
    worker = Channel.from_descriptor(int(sys.argv[1]))
    folders: list[str] = []
    with suppress(ChannelClosed):
        while True:
            request = worker.receive()
            if "imports" in request:
                folders = request["folders"]
                _preload(request["imports"])
                with suppress(ChannelClosed):  # A later request may name more folders.
                    worker.send({})
                continue
            descriptors = worker.take_descriptors()
            if os.fork() == 0:
                worker.close()
                _become(request, *descriptors)
            for passed in descriptors:
                os.close(passed)
    for folder in folders:  # The worker is gone, perhaps killed before it could clean up.
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _preload(modules: list[str]) -> None:
    gc.disable()  # Imports leave little garbage, and to look for it takes a sixth of their time.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may run a command, and ask how it ended.
    importlib.import_module("torch")
    for name in modules:
        with suppress(ImportError):  # A child that needs it meets the same error, and reports it.
            importlib.import_module(name)
    if "triton" in modules and not os.environ.get("TRITON_INTERPRET"):
        _fingerprint_triton()
    seccomp.available()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ChildProcessError):  # The children that ended meanwhile.
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    gc.freeze()  # Or each child's first collection would copy every page of torch's objects.
    gc.enable()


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
            os.execvp(command[0], [*command, sys.executable, "-P", "-m", request["module"], str(channel)])
        importlib.import_module(request["module"]).serve(Channel.from_descriptor(channel))

    try:
        leave_fork_parent(output)
        policy = Policy.from_json(request["policy"])
        supervise(policy, request["layers"], socket.socket(fileno=control), socket.socket(fileno=turns), payload)
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
