"""Large problems fit on a GPU only if each process frees its memory between turns."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ...problems.tensors.gpu_memory import unused_cache_bytes


class MemoryLoan:
    """Taking or returning gigabytes costs more than a call, so in a timed batch the judge asks for each by itself."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._bytes = 0
        self._held = False

    def take(self) -> None:
        """Allocates the memory into torch's cache, where the model will find it."""
        self._held = True
        if self._bytes:
            with suppress(torch.OutOfMemoryError):
                torch.empty(self._bytes, dtype=torch.uint8, device=self._device)

    def give_back(self) -> None:
        held, self._held = self._held, False
        if not held or self._device.type != "cuda":
            return
        unused, self._bytes = unused_cache_bytes(), 0
        if unused > torch.cuda.get_device_properties(0).total_memory // 16:
            torch.cuda.empty_cache()
            needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            self._bytes = min(unused - unused_cache_bytes(), needed + needed // 2)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.take()
        yield
        self.give_back()
