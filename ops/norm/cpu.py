"""The norm on a CPU."""

import torch

from ..cpu_extension import extension
from .reference import Norm, norm_arguments


def norm(
    x: torch.Tensor, how: Norm, residual: torch.Tensor | None = None, keeps_sum: bool = True
) -> tuple[torch.Tensor, ...]:
    residual = None if residual is None else residual.reshape(x.shape).contiguous()
    out = extension.norm_kernel(x.contiguous(), residual, *norm_arguments(how))
    return (out, x if residual is None else x + residual) if keeps_sum else (out,)
