"""What a generated starter asks about a call, to choose one of its programs."""

from collections.abc import Callable
from typing import Any

import torch

FEW_ROWS = 8
"""Up to here a matrix product is bound by reading its weights. Beyond it, the vendor's library is better."""
MISSING = "missing"


def rows_in(x: torch.Tensor) -> int:
    return x.shape[:-1].numel()


def kind_of(read: Callable[[], Any]) -> str:
    """Describes an argument or a setting, but for the sizes and values of its tensors. It may be missing."""
    try:
        value = read()
    except (AttributeError, LookupError, TypeError):
        return MISSING
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} in {value.dim()}d"
    if value is None or isinstance(value, int | float | str | torch.Size):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
