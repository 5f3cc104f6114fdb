"""Decode attention on a CPU."""

import torch

from ..cpu_extension import extension
from ..norm.reference import norm_arguments
from .reference import AttentionSpec, checked_inputs


def attention(
    qkv: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    spec: AttentionSpec,
    position: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    given = checked_inputs(qkv, keys, values, spec, position, mask)
    place = keys.shape[2] if position is None else int(position)
    if spec.layout.key >= 0 and not 0 <= place < given.length:
        raise IndexError(f"A cache of {given.length} tokens has no position {place}.")
    mask = given.mask if given.mask is None or given.mask.dtype == torch.bool else given.mask.float()
    cos, sin = (None if x is None else x.float() for x in (given.cos, given.sin))
    sizes = [*spec.layout, *(spec.rotary[2:] if spec.rotary else (0, 0, 0))]
    sizes += [given.mask_stride, given.rope_stride, given.length, place]
    norms = (*norm_arguments(spec.q_norm), *norm_arguments(spec.k_norm))
    return extension.attention_kernel(*given[:3], mask, cos, sin, sizes, spec.scale, spec.softcap, *norms)
