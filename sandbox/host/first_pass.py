"""The worker's side of the first pass: builds what a candidate asks for before the device is taken."""

import threading
import time
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from ..devices.inventory import Device, spare_cores
from ..ipc.channel import ChannelClosed
from ..ipc.messages import Failure, FindBuilds, StagedProblem
from ..machine_faults import Killed
from .builds import AttemptBuilds
from .fork_server import ForkServer
from .judges import await_message, device_policy

_MOST_SECONDS = 30


def run_first_pass(
    forks: ForkServer,
    staged: StagedProblem,
    source: str,
    device: Device,
    builds: AttemptBuilds,
    scratch: Path,
    timeout: float,
    cancel: threading.Event,
) -> Failure | None:
    """Imports the candidate to find its builds, and returns what it raised, if anything.

    That may only mean that it needs a GPU.
    """
    hidden = replace(device, uuid=None)
    policy = replace(device_policy(hidden, scratch, [staged.folder, builds.folder]), gpu=False, cores=spare_cores())
    runner = forks.spawn(policy)
    deadline = time.monotonic() + min(timeout, _MOST_SECONDS) - builds.seconds
    try:
        runner.channel.send(FindBuilds(staged=staged, source=source, arch=device.arch).to_wire(), timeout=_MOST_SECONDS)
        while "build" in (reply := await_message(runner.channel, deadline + builds.seconds - time.monotonic(), cancel)):
            runner.channel.send(builds.answer(reply["build"], builds.folder), timeout=_MOST_SECONDS)
        return None if "done" in reply else Failure.model_validate(reply.get("failure"))
    except (ChannelClosed, TimeoutError, ValidationError) as error:
        if isinstance(error, ChannelClosed) and runner.process.has_ended(within=1) and runner.stop().was_killed:
            raise Killed("The process that finds a candidate's builds was killed from outside.") from None
        return Failure(status="runtime_error", code="crash", message="The candidate crashed or hung on import.")
    finally:
        runner.stop()
