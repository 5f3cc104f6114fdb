"""Attention among all tokens of each sequence, with no cache: an encoder's, or a vision transformer's."""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class SelfAttentionSpec(NamedTuple):
    heads: int
    size: int
    query: int
    """Where the first head's begins, in a row of the projections' output. The same for `key` and `value`."""
    key: int
    value: int
    stride: int
    """From one head to the next."""
    scale: float
    is_causal: bool = False


def self_attention(qkv: torch.Tensor, spec: SelfAttentionSpec, mask: torch.Tensor | None = None) -> torch.Tensor:
    """`qkv` is [batch, tokens, features], and the result has the heads side by side. The mask is as torch's own."""
    query, key, value = (heads_at(qkv, start, spec) for start in (spec.query, spec.key, spec.value))
    mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=spec.is_causal, scale=spec.scale)
    return mixed.transpose(1, 2).flatten(2)


def heads_at(qkv: torch.Tensor, start: int, spec: SelfAttentionSpec) -> torch.Tensor:
    """A view, as [batch, heads, tokens, size]."""
    return qkv[..., start:].unfold(-1, spec.size, spec.stride)[:, :, : spec.heads].transpose(1, 2)
