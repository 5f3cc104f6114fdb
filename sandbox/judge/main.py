"""A judge's loop: one problem, any number of attempts."""

import traceback
from contextlib import suppress

import torch

from kernelloop.errors import InfraError, KernelloopError

from ..ipc.channel import Channel, ChannelClosed
from ..ipc.messages import Done, Failed, JudgeRequest, Rested
from ..machine_faults import OUT_OF_MEMORY, code_of_error
from ..runtime.torch_setup import release_gpu_cache
from ..verdict import verdict_for
from .faults import ReferenceFailed, Rejected
from .runners import WorkerChannel
from .session import Session

_MOMENT_SECONDS = 0.1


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
                worker.access.hold("none")
            except ChannelClosed:
                raise
            except Exception as error:
                worker.tell(Failed(verdict=verdict_for(_with_owner(error)).model_dump_json()))
                return
            worker.tell(Done(result=result.model_dump_json(), traits=session.new_traits()))
            can_go_on = session.rest(request)
            worker.tell(Rested(can_go_on=can_go_on))
            if can_go_on and not channel.has_message(_MOMENT_SECONDS):
                release_gpu_cache()


def _with_owner(error: Exception) -> KernelloopError:
    """Says whose fault an error is.

    A candidate's faults are verdicts by now, so a rejection that comes this far is of the reference.
    """
    if isinstance(error, KernelloopError):
        return error
    if isinstance(error, Rejected):
        return ReferenceFailed(error, "reference_failed")
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or code_of_error(error) == OUT_OF_MEMORY:
        message = "The device has too little free memory to judge this problem. --size can make a problem smaller."
        return InfraError(message, OUT_OF_MEMORY)
    return InfraError(f"The judge failed:\n{''.join(traceback.format_exception(error)[-8:])}")
