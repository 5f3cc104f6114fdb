"""Poisons fresh memory and puts guard bytes after it, so that unwritten output and writes past the end show."""

from collections import deque
from typing import Any, NamedTuple

import torch

from ....problems.compare.native import UNINITIALISED
from ....problems.tensors.dispatch import OperatorMode, is_capturing, name_of
from ....runtime.tensors.memory import span
from ....runtime.tensors.tree import describe
from ...ipc.arena import POISON

_INITIALISED = {"clone"} | {
    form.format(fill) for fill in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")
}
_GUARD_BYTES = 2**16
_GUARD = 0xA5
_MOST_BYTES_HELD = 2**30
_MOST_TENSORS_HELD = 1024


class _Guarded(NamedTuple):
    tensor: torch.Tensor
    shape: torch.Size
    guard: torch.Tensor


class GuardedMemory(OperatorMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.overrun: str | None = None
        self._device = device
        self._held: deque[_Guarded] = deque()
        self._bytes_held = 0

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = name_of(op)
        if name not in UNINITIALISED and name not in _INITIALISED:
            return result
        plain = type(result) is torch.Tensor and result.layout == torch.strided and "out" not in kwargs
        if not plain or result.device != self._device or not result.numel() or is_capturing():
            return result
        self._release_oldest()
        dtype, shape, stride, size = result.dtype, result.shape, result.stride(), span(result) * result.element_size()
        contents = result if name in _INITIALISED else None
        del result
        memory = torch.full((size + _GUARD_BYTES,), POISON, dtype=torch.uint8, device=self._device)
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        tensor.set_(memory.untyped_storage(), 0, shape, stride)  # pyright: ignore
        self._held.append(_Guarded(tensor, shape, memory[size:].fill_(_GUARD)))
        self._bytes_held += size
        return tensor if contents is None else tensor.copy_(contents)

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        super().__exit__(exc_type, exc_val, exc_tb)
        while self._held and exc_type is None:
            self._verify(self._held.popleft())

    def _release_oldest(self) -> None:
        # The newest few are kept whatever their size: their kernel may not have been launched yet.
        while len(self._held) > 4 and (self._bytes_held > _MOST_BYTES_HELD or len(self._held) > _MOST_TENSORS_HELD):
            oldest = self._held.popleft()
            self._bytes_held -= oldest.guard.storage_offset()
            self._verify(oldest)

    def _verify(self, held: _Guarded) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        resized = held.tensor.shape != held.shape
        if not resized and not self.overrun and len(touched := (held.guard != _GUARD).nonzero()):
            elements = int(touched[-1]) // held.tensor.element_size() + 1
            self.overrun = f"{elements:,} elements past the end of a {describe(held.tensor)} tensor"
