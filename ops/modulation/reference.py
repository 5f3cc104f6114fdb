"""A gated residual and a norm that is scaled and shifted, all by vectors of each sample, as in diffusion models."""

from typing import NamedTuple

import torch

from ..norm.reference import Norm, norm


class Modulation(NamedTuple):
    """Its vectors are [batch, 1, features]."""

    norm: Norm
    scale: torch.Tensor | None
    shift: torch.Tensor | None
    offset: float = 0.0
    """Added to the scale."""


def modulation(
    x: torch.Tensor, how: Modulation | None, residual: torch.Tensor | None = None, gate: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` is [batch, tokens, features]. Returns the modulated norm of `residual + gate * x`, and that sum.

    Without `how`, both are the sum.
    """
    total = x if gate is None else gate * x
    total = total if residual is None else residual + total
    return (total, total) if how is None else (modulated(norm(total, how.norm)[0], how), total)


def modulated(y: torch.Tensor, how: Modulation) -> torch.Tensor:
    y = y if how.scale is None else y * (how.scale + how.offset)
    return y if how.shift is None else y + how.shift
