"""Modulation on a CPU, where only the norm has a kernel."""

import torch

from ..norm.cpu import norm
from . import reference
from .reference import Modulation


def modulation(
    x: torch.Tensor, how: Modulation | None, residual: torch.Tensor | None = None, gate: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    total = reference.modulation(x, None, residual, gate)[0]
    return (total, total) if how is None else (reference.modulated(norm(total, how.norm)[0], how), total)
