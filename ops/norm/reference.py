"""RMS norm and layer norm over the last dimension, with or without a residual before it."""

from typing import Any, NamedTuple

import torch


class Norm(NamedTuple):
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    centered: bool = False
    """True for a layer norm, which subtracts the mean first."""
    offset: float = 0.0
    """Added to the weight. Gemma's is 1."""


def norm(
    x: torch.Tensor, how: Norm, residual: torch.Tensor | None = None, keeps_sum: bool = True
) -> tuple[torch.Tensor, ...]:
    """Returns the norm of `x + residual`, and if it `keeps_sum`, that too."""
    total = x if residual is None else x + residual.reshape(x.shape)
    y = total - total.mean(-1, keepdim=True) if how.centered else total
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + how.eps)
    y = y if how.weight is None else y * (how.weight + how.offset)
    return (y if how.bias is None else y + how.bias, total)[: 1 + keeps_sum]


def norm_arguments(how: Norm | None) -> tuple[int, Any, Any, float, float]:
    """As kernels take a norm: its kind (0 for none, 1 for RMS, 2 for layer norm), weight, bias, eps and offset."""
    return (0, None, None, 0.0, 0.0) if how is None else (1 + how.centered, how.weight, how.bias, how.eps, how.offset)
