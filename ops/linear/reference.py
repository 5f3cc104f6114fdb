"""Up to three linear layers on one input, with a norm before them, and an activation, a gate and a residual after."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..activations import ACTIVATIONS
from ..dispatch import FEW_ROWS
from ..norm import reference
from ..norm.reference import Norm

Biases = Sequence[torch.Tensor | None]


def linear(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Biases,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    counter: torch.Tensor | None = None,
    *,
    normalise: Callable[..., Any] = reference.norm,
    multiply: Callable[..., torch.Tensor] = F.linear,
) -> torch.Tensor:
    """The layers' outputs side by side. If `gated`: activation(x @ w0.T) * (x @ w1.T).

    One is added to `counter`, which saves a launch for a cache's length. For many rows a kernel calls this, with its
    own functions to `normalise` and `multiply`.
    """
    if counter is not None:
        counter.add_(1)
    x = x if norm is None else normalise(x, norm)[0]
    parts = [multiply(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if gated:
        y = ACTIVATIONS[activation](parts[0]).mul_(parts[1])
    else:
        y = ACTIVATIONS[activation](parts[0] if len(parts) == 1 else torch.cat(parts, -1))
    return y if residual is None else y.add_(residual.reshape(y.shape))


def suits_gemv(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> bool:
    """Whether the rows are few, and the weights fit them and are laid out alike, by rows or by columns."""
    strides, width = weights[0].stride(), x.size(-1)
    for weight in weights:
        if weight.stride() != strides or weight.size(1) != width:
            return False
    return 1 in strides and 0 < x.numel() <= FEW_ROWS * width
