"""Attention for one new token of each sequence: norms on q and k, rotary embedding, the write to the cache, softmax."""

from typing import NamedTuple

import torch

from ..dispatch import rows_in
from ..norm.reference import Norm, norm


class HeadLayout(NamedTuple):
    """Where the heads lie in a row of the projections' output. A group is the query heads that share a key head."""

    heads: int
    query: int
    query_stride: int
    """From one group's first query head to the next group's."""
    key: int = -1
    """Negative for cross-attention, which only reads its cache."""
    value: int = -1
    kv_stride: int = 0


class Rotary(NamedTuple):
    cos: torch.Tensor
    """One row, or one for each sequence."""
    sin: torch.Tensor
    size: int
    """So many of a head's first elements are rotated."""
    adjacent: bool = False
    """Whether neighbours form a pair. Otherwise the two halves do."""
    per_pair: bool = False
    """Whether `cos` and `sin` have an entry for each pair. Otherwise they have one for each element."""


class AttentionSpec(NamedTuple):
    layout: HeadLayout
    scale: float
    rotary: Rotary | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    softcap: float = 0.0


def attention(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    spec: AttentionSpec,
    position: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the heads' outputs side by side, and the cache, which is [batch, groups, length, head size].

    With a `position` the cache is written there. Without one, longer copies of it are returned. The `mask` has one row,
    or one for each sequence. It is added to the scores, or if boolean says which tokens are visible.
    """
    (_, groups, _, size), layout = keys.shape, spec.layout
    if layout.key >= 0:
        key = embedded(heads_of(qkv, layout.key, layout.kv_stride, groups, 1, size), spec.k_norm, spec.rotary)
        value = heads_of(qkv, layout.value, layout.kv_stride, groups, 1, size)
        if position is None:
            keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        else:
            keys, values = keys.index_copy_(2, position.view(1), key), values.index_copy_(2, position.view(1), value)
    query = heads_of(qkv, layout.query, layout.query_stride, groups, layout.heads // groups, size)
    scores = embedded(query, spec.q_norm, spec.rotary) @ keys.mT * spec.scale
    scores = spec.softcap * torch.tanh(scores / spec.softcap) if spec.softcap else scores
    if mask is not None:
        mask = mask.reshape(-1, 1, 1, mask.shape[-1])[..., : keys.shape[2]]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ values).reshape(*qkv.shape[:-1], layout.heads * size), keys, values


def heads_of(qkv: torch.Tensor, start: int, stride: int, groups: int, per_group: int, size: int) -> torch.Tensor:
    """As [batch, groups, per_group, size]."""
    rows = qkv.reshape(-1, qkv.shape[-1])
    parts = [rows[:, start + group * stride :][:, : per_group * size] for group in range(groups)]
    return torch.stack(parts, 1).unflatten(-1, (per_group, size))


def embedded(heads: torch.Tensor, how: Norm | None, rotary: Rotary | None) -> torch.Tensor:
    """After the norm and the rotary embedding."""
    heads = heads if how is None else norm(heads, how)[0]
    if rotary is None:
        return heads
    own, half = torch.arange(rotary.size, device=heads.device), rotary.size // 2
    partner, pair = (own ^ 1, own // 2) if rotary.adjacent else ((own + half) % rotary.size, own % half)
    cos, sin = (x.reshape(-1, 1, 1, x.shape[-1])[..., pair if rotary.per_pair else own] for x in rotary[:2])
    rotated = heads[..., own] * cos + torch.where(own < partner, -heads[..., partner], heads[..., partner]) * sin
    return torch.cat([rotated.to(heads.dtype), heads[..., rotary.size :]], -1)


class AttentionInputs(NamedTuple):
    """What a kernel reads, all of it contiguous. A stride is 0 where all sequences share one row."""

    qkv: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    mask: torch.Tensor | None
    mask_stride: int
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    rope_stride: int
    length: int
    """Of the cache, after the step."""


def checked_inputs(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    spec: AttentionSpec,
    position: torch.Tensor | None,
    mask: torch.Tensor | None,
) -> AttentionInputs:
    """Raises unless a kernel would stay inside them."""
    batch, length = len(keys), keys.shape[2] + (spec.layout.key >= 0 and position is None)
    cos, sin = spec.rotary[:2] if spec.rotary else (None, None)

    def stride(rows: torch.Tensor | None) -> int:
        if rows is not None and rows_in(rows) not in (1, batch):
            raise ValueError(f"A tensor of {list(rows.shape)} does not fit a step of {batch} sequences.")
        return 0 if rows is None or rows_in(rows) == 1 else rows.shape[-1]

    if rows_in(qkv) != batch or keys.shape != values.shape or (mask is not None and mask.shape[-1] < length):
        raise ValueError("The cache does not fit the call.")
    if position is not None and not (keys.is_contiguous() and values.is_contiguous()):
        raise ValueError("A cache that is written in place must be contiguous.")
    if cos is not None and sin is not None and cos.shape != sin.shape:
        raise ValueError("The rotary tables differ in shape.")
    mask, cos, sin = (None if x is None else x.contiguous() for x in (mask, cos, sin))
    dense = (qkv.contiguous(), keys.contiguous(), values.contiguous())
    return AttentionInputs(*dense, mask, stride(mask), cos, sin, stride(cos), length)
