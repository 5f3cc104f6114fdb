"""The norm on a CPU."""

import torch

from ..cpu_extension import extension
from .reference import Norm, norm_arguments


def norm(
    x: torch.Tensor, how: Norm, residual: torch.Tensor | None = None, keeps_sum: bool = True
) -> tuple[torch.Tensor, ...]:
    total = x if residual is None else x + residual.reshape(x.shape)
    return (extension.norm_kernel(total.contiguous(), *norm_arguments(how)), total)[: 1 + keeps_sum]
