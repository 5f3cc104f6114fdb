"""Routed experts for a few tokens: each goes through the gated MLPs chosen for it, and their outputs are mixed."""

from typing import NamedTuple

import torch

from ..activations import ACTIVATIONS


class ExpertWeights(NamedTuple):
    """Each is [experts, out_features, in_features], laid out by rows or by columns."""

    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor


def experts(
    x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, weights: ExpertWeights, activation: str | None
) -> torch.Tensor:
    """`x` is [tokens, features]. `chosen` and `shares` are [tokens, k]. A number that names no expert adds nothing."""
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        if 0 <= expert < len(weights.gate):
            tokens, slots = torch.where(chosen == expert)
            gate, up, down = (each[expert].to(x.dtype) for each in weights)
            hidden = ACTIVATIONS[activation](x[tokens] @ gate.T) * (x[tokens] @ up.T)
            out.index_add_(0, tokens, hidden @ down.T * shares[tokens, slots, None].to(x.dtype))
    return out


def check_shapes(x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, weights: ExpertWeights) -> None:
    """Raises unless a kernel would stay inside them."""
    count, hidden, width = weights.gate.shape
    are_alike = weights.up.shape == weights.gate.shape and weights.up.stride() == weights.gate.stride()
    if not are_alike or weights.down.shape != (count, width, hidden) or any(1 not in w.stride()[1:] for w in weights):
        raise ValueError("The experts' weights do not fit each other.")
    if chosen.dim() != 2 or x.shape != (len(chosen), width) or shares.shape != chosen.shape:
        raise ValueError("The routing does not fit the tokens.")
