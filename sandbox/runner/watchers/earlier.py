"""Holds on to what earlier calls returned, as a caller would, to see whether later calls overwrite it."""

from typing import NamedTuple

import torch

from ....runtime.tensors.kinds import as_bits
from ....runtime.tensors.memory import storages_of

_SAMPLE = 2**16
_FIRST_CALLS = 4
_SMALL_BYTES = 2**26


class _Held(NamedTuple):
    path: str
    tensor: torch.Tensor
    sample: torch.Tensor


class EarlierResults:
    """Results that later calls must not change: the last call's, and if they are small the first few calls', since a
    kernel may rotate several buffers.
    """

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._most_bytes = torch.cuda.get_device_properties(0).total_memory // 8 if on_gpu else 2**30
        self._first: list[list[_Held]] = []
        self._last: list[_Held] = []

    def forget(self, *, everything: bool) -> None:
        self._last = []
        self._first = [] if everything else self._first

    def keep(self, results: dict[str, torch.Tensor], inputs: list[torch.Tensor]) -> None:
        """Starts to watch a call's results. A view of an input is left out, since the caller may change that input."""
        theirs = {place for block in inputs for place in storages_of(block)}
        own = {path: x for path, x in results.items() if x.layout == torch.strided and not storages_of(x) & theirs}
        size = sum(tensor.nbytes for tensor in own.values())
        self._last = [_Held(path, x.detach(), _sample(x)) for path, x in own.items() if size <= self._most_bytes]
        if size <= _SMALL_BYTES and len(self._first) < _FIRST_CALLS:
            self._first.append(self._last)

    def overwritten(self, *, everything: bool) -> list[str]:
        held = [each for call in [*(self._first if everything else []), self._last] for each in call]
        return sorted({each.path for each in held if _has_changed(each)})


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return as_bits(tensor).reshape(-1)[:: (tensor.numel() // _SAMPLE) | 1].clone()


def _has_changed(held: _Held) -> bool:
    try:
        return not torch.equal(_sample(held.tensor), held.sample)
    except RuntimeError as error:
        if "overwritten" not in str(error):  # As torch.compile says of a CUDA graph's output.
            raise
        return True
