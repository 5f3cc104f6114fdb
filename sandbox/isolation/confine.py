"""Runs one command, such as a compiler, inside the sandbox."""

import json
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..devices.inventory import spare_cores
from .handle import CappedOutput, Confined, Finished
from .launcher import LAUNCHER
from .layers import active_layers
from .policy import Policy, make_policy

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
    request = {"policy": policy.to_json(), "layers": active_layers(), "command": [*map(str, argv)]}
    ours, theirs = socket.socketpair()
    our_output, their_output = os.pipe()
    their_request, our_request = os.pipe()
    process = Confined(ours, CappedOutput(our_output, _OUTPUT_CAP))
    try:
        with suppress(BrokenPipeError), os.fdopen(our_request, "w") as to_supervisor:
            with theirs, os.fdopen(their_request), os.fdopen(their_output):
                LAUNCHER.hand_over([their_request, theirs.fileno(), their_output])
            json.dump(request, to_supervisor)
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
