"""Fixed buffers for the states of recurrent layers, as Mamba, gated DeltaNets and short convolutions have."""

import torch


class FixedStates:
    """A step overwrites its states, where it only adds to keys and values. So a step made ahead needs a backup."""

    def __init__(self, like: list[torch.Tensor]) -> None:
        self.tensors = [torch.zeros_like(each) for each in like]
        self._backup = [torch.zeros_like(each) for each in like]
        self.byte_count = 2 * sum(each.nbytes for each in like)

    def fill(self, given: list[torch.Tensor]) -> None:
        _copy(self.tensors, given)

    def back_up(self) -> None:
        _copy(self._backup, self.tensors)

    def hand_back(self, own: list[torch.Tensor], *, from_backup: bool) -> None:
        """In place, as the model itself updates them."""
        if own:
            with torch.inference_mode():  # They may have been made in that mode, by another thread.
                _copy(own, self._backup if from_backup else self.tensors)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch for each dtype."""
    for dtype in {each.dtype for each in targets}:
        torch._foreach_copy_([x for x in targets if x.dtype == dtype], [x for x in sources if x.dtype == dtype])
