"""Lets kernels and graphs run one at a time, on the right device, and in order across streams.

A verdict is about calls made one after another. A kernel may keep scratch memory between them, and a graph always does.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

LOCK = torch.__dict__.setdefault("_kernelloop_lock", threading.RLock())
"""One for the process, and not for each package: a first call also borrows torch's global generators."""

_last_streams: dict[int, Any] = {}


def in_turn(device: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it with `LOCK` held. `device` is the index of a GPU, or None on the CPU."""
    if device is None:
        return function(*args, **kwargs)
    if torch._C._cuda_getDevice() != device:
        with torch.cuda.device(device):
            return in_turn(device, function, *args, **kwargs)
    last = _last_streams.get(device)
    is_other_stream = last is None or last.cuda_stream != torch._C._cuda_getCurrentRawStream(device)
    if is_other_stream and not torch.cuda.is_current_stream_capturing():
        _last_streams[device] = stream = torch.cuda.current_stream(device)
        if last is not None:
            stream.wait_stream(last)
    return function(*args, **kwargs)


def is_on_side_stream(device: int | None) -> bool:
    """A CUDA graph is always captured on one. The default stream's handle is 0."""
    return device is not None and torch._C._cuda_getCurrentRawStream(device) != 0
