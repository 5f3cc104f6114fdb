"""The worker's side of the first pass: builds what a candidate asks for before the device is taken."""

import re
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
_PRINTED_ERROR = re.compile(r"[\w.]+:\d+:\d+: (?:error|note: Pipeline).*|Assertion `.*")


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
        if "done" in reply:
            return None
        return with_compilers_errors(Failure.model_validate(reply.get("failure")), runner.process.output_so_far())
    except (ChannelClosed, TimeoutError, ValidationError) as error:
        if isinstance(error, ChannelClosed) and runner.process.has_ended(within=1) and runner.stop().was_killed:
            raise Killed("The process that finds a candidate's builds was killed from outside.") from None
        return Failure(status="runtime_error", code="crash", message="The candidate crashed or hung on import.")
    finally:
        runner.stop()


def with_compilers_errors(failure: Failure, output: str) -> Failure:
    """Where one of Triton's passes fails, its exception says only that. The pass prints the line and the cause."""
    printed = [*dict.fromkeys(_PRINTED_ERROR.findall(output))][:4] if failure.code == "triton_error" else []
    lines = [each.partition(": reproducer")[0][:400] for each in printed]
    if any("Pipeline`" in each for each in lines):
        lines.append("That pass overlaps a loop's loads with its products. Try num_stages=1, or no `if` in the loop.")
    return failure.model_copy(update={"message": "\n".join([failure.message, *lines])})
