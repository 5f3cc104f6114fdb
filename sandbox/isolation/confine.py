"""Runs one command, such as a compiler, inside the sandbox."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..devices.inventory import spare_cores
from .handle import CappedOutput, Confined, Finished
from .layers import active_layers
from .policy import Policy, clean_env, make_policy

_OUTPUT_CAP = 4 * 2**20


def run_confined(
    argv: Sequence[str | Path],
    *,
    scratch: Path,
    readable: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
    timeout: float,
    cancel: threading.Event | None = None,
) -> Finished:
    """`scratch` is the working folder and the only writable one. Both output streams come back as one text."""
    return run_under(replace(make_policy(scratch, readable, env), cores=spare_cores()), argv, timeout, cancel)


def run_under(
    policy: Policy, argv: Sequence[str | Path], timeout: float, cancel: threading.Event | None = None
) -> Finished:
    ours, theirs = socket.socketpair()
    read_end, write_end = os.pipe()
    process = Confined(ours, CappedOutput(read_end, _OUTPUT_CAP))
    launcher = [sys.executable, "-P", "-m", f"{__package__}.launch", str(theirs.fileno()), ",".join(active_layers())]
    with theirs, os.fdopen(write_end) as output:
        supervisor = subprocess.Popen(
            [*launcher, *argv],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=clean_env(),
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    with supervisor:
        assert supervisor.stdin
        try:
            supervisor.stdin.write(policy.to_json().encode())
            supervisor.stdin.close()
            timed_out = _wait(process, time.monotonic() + timeout, cancel)
        finally:
            finished = process.stop()
    return replace(finished, timed_out=timed_out)


def _wait(process: Confined, deadline: float, cancel: threading.Event | None) -> bool:
    """Returns whether the deadline passed."""
    while not process.has_ended(within=0.1) and not (cancel and cancel.is_set()):
        if time.monotonic() > deadline:
            return True
    return False
