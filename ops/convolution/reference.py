"""A 2-d convolution with the batch norm, the residual and the activation after it, in that order."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..activations import ACTIVATIONS


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int = 1


class BatchNorm(NamedTuple):
    """With its running statistics."""

    mean: torch.Tensor
    variance: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float


def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Geometry,
    norm: BatchNorm | None = None,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    y = F.conv2d(x, weight, bias, *geometry)
    y = y if norm is None else F.batch_norm(y, *norm[:4], eps=norm.eps)
    return ACTIVATIONS[activation](y if residual is None else y + residual)
