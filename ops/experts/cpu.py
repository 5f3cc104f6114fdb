"""Routed experts on a CPU."""

import torch

from ..activations import ACTIVATION_NUMBERS
from ..cpu_extension import extension
from .reference import ExpertWeights, check_shapes


def experts(
    x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, weights: ExpertWeights, activation: str | None
) -> torch.Tensor:
    check_shapes(x, chosen, shares, weights)
    routing = chosen.long().contiguous(), shares.float().contiguous()
    return extension.experts_kernel(x.contiguous(), *routing, *weights, ACTIVATION_NUMBERS[activation])
