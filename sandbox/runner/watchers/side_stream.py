"""Makes a call on a stream of its own, so timed that work on a stream not joined to it gives wrong results."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CYCLES_PER_SECOND = 2e9
_LEAST_DELAY_SECONDS = 0.005


@contextmanager
def on_side_stream(inputs: list[torch.Tensor], call_seconds: float, *, late_inputs: bool) -> Iterator[None]:
    """Runs a call on a new stream, so that a launch on the default stream gives a wrong result.

    Either the inputs arrive late on the new stream, or the default stream is busy until the results have been taken.
    """
    inputs = [block for block in inputs if block.is_cuda]
    saved, stream = [block.clone() for block in inputs], torch.cuda.Stream()
    for block in inputs:
        block.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream if late_inputs else None):
        torch.cuda._sleep(int((_LEAST_DELAY_SECONDS + 3 * call_seconds) * _CYCLES_PER_SECOND))
    with torch.cuda.stream(stream):
        _copy(inputs, saved)
        yield
        _copy(saved, inputs)
    torch.cuda.synchronize()
    _copy(inputs, saved)


def _copy(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
