"""Brings small tensors to the host without waiting for work that is launched after them."""

import torch


class HostCopies:
    """The tensors lie on one device. Their copying starts at once."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = [each.to("cpu", non_blocking=each.is_cuda, copy=True) for each in tensors]
        self._arrival = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[torch.Tensor]:
        if self._arrival:
            self._arrival.synchronize()
        return self._copies
