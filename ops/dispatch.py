"""What a generated starter needs to choose one of its programs, and to reach its weights."""

from collections.abc import Callable
from enum import Enum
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
    if isinstance(value, QuickModule):
        value = vars(value)["__module"]
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} in {value.dim()}d"
    if value is None or isinstance(value, int | float | str | torch.Size | torch.dtype):
        return repr(value)
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    return getattr(value, "__name__", type(value).__name__)


class QuickModule:
    """Stands for a module, and looks up each child and parameter only once. It holds them, and no copies.

    `nn.Module` takes a microsecond for each step of such a path, which adds up to as much as a small layer's kernels.
    """

    def __init__(self, module: Any) -> None:
        vars(self)["__module"] = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(vars(self)["__module"], name)
        if isinstance(value, torch.nn.Module | torch.nn.Parameter):
            value = vars(self)[name] = QuickModule(value) if isinstance(value, torch.nn.Module) else value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        setattr(vars(self)["__module"], name, value)

    def __getitem__(self, place: int) -> Any:
        return getattr(self, str(place))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["__module"](*args, **kwargs)
