"""A judge's loop: one problem, any number of attempts."""

import traceback
from contextlib import suppress

import torch

from kernelloop.errors import ProblemError

from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import JudgeRequest
from ..verdict import Verdict
from .faults import Rejected
from .runners import WorkerChannel
from .session import Session


def serve(channel: Channel) -> None:
    # With a thread on every core, one busy core would stall each of the judge's operators.
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    worker = WorkerChannel(channel)
    session = Session(worker)
    with suppress(ChannelClosed):
        while True:
            request = JudgeRequest.model_validate_json(channel.receive()["request"])
            try:
                result = session.describe(request) if request.source is None else session.judge(request)
            except ChannelClosed:
                raise
            except Exception as error:
                # The worker ends this judge, since its state can no longer be trusted.
                worker.tell("failed", verdict=_failure(error).model_dump_json())
                return
            worker.tell("done", result=result.model_dump_json(), fit=session.rest())


def _failure(error: Exception) -> Verdict:
    if isinstance(error, ProblemError):
        return Verdict(status="problem_error", code=error.code, feedback=str(error))
    if isinstance(error, Rejected):
        return Verdict(status="problem_error", code="reference_failed", feedback=error.verdict.feedback)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        message = "The device has too little free memory to judge this problem. --size can make a problem smaller."
        return Verdict(status="infra_error", code="out_of_memory", feedback=message)
    details = "".join(traceback.format_exception(error)[-8:])
    return Verdict(status="infra_error", code="internal", feedback=f"The judge failed:\n{details}")
