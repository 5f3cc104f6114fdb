"""JSON messages and file descriptors over a Unix socket."""

import json
import os
import socket
import time
from collections.abc import Sequence
from typing import Any

from ..isolation.handle import is_readable

_LARGEST_MESSAGE = 32 * 2**20
_MOST_DESCRIPTORS = 8


class ChannelClosed(Exception):
    """The other end has gone, or sent something that is not a message."""


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._descriptors: list[int] = []

    @classmethod
    def from_descriptor(cls, descriptor: int) -> "Channel":
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = (), timeout: float | None = None) -> None:
        body = json.dumps(message, default=os.fspath).encode()
        try:
            self._socket.settimeout(timeout)
            socket.send_fds(self._socket, [len(body).to_bytes(4)], descriptors, socket.MSG_NOSIGNAL)
            self._socket.sendall(body, socket.MSG_NOSIGNAL)
        except TimeoutError:
            raise
        except OSError as error:
            raise ChannelClosed(str(error)) from None

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """Raises `TimeoutError` unless the whole message comes in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for unclaimed in self.take_descriptors():
            os.close(unclaimed)
        size = int.from_bytes(self._read(4, deadline, with_descriptors=True))
        if size > _LARGEST_MESSAGE:
            raise ChannelClosed("the message is too large")
        try:
            message = json.loads(self._read(size, deadline))
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ChannelClosed("the message is not a JSON object")
        return message

    def has_message(self, timeout: float = 0) -> bool:
        return is_readable(self._socket, timeout)

    def take_descriptors(self) -> list[int]:
        """Those that came with the last message. The caller closes them."""
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self) -> None:
        for unclaimed in self.take_descriptors():
            os.close(unclaimed)
        self._socket.close()

    def _read(self, size: int, deadline: float | None, *, with_descriptors: bool = False) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                self._socket.settimeout(None if deadline is None else max(deadline - time.monotonic(), 1e-4))
                most = _MOST_DESCRIPTORS if with_descriptors else 0
                chunk, descriptors, _, _ = socket.recv_fds(self._socket, min(size - len(data), 2**20), most)
            except TimeoutError:
                raise
            except OSError as error:
                raise ChannelClosed(str(error)) from None
            self._descriptors += descriptors
            if not chunk:
                raise ChannelClosed("the other end has gone")
            data += chunk
        return data
