"""Runs in a judge that is started during a build. It makes its CUDA context at once, and not at its first request."""

from contextlib import suppress

from ..ipc.channel import Channel, ChannelClosed
from ..judge.main import serve as serve_as_judge
from ..runtime.torch_setup import open_device


def serve(channel: Channel) -> None:
    with suppress(ChannelClosed):
        # The first request meets the same fault, and says whose it is.
        with suppress(RuntimeError):
            open_device(channel.receive()["device"])
        channel.send({})
        serve_as_judge(channel)
