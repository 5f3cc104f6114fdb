"""Bounds the memory of attention in a wide type. torch has no fused kernel for that, and so holds all the scores."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

MOST_SCORES = 2**26
_ATTENTION: Any = F.scaled_dot_product_attention


def attention_by_heads() -> AbstractContextManager[Any]:
    """Inside, a large call of torch's attention is made for a few heads at a time.

    A `TorchFunctionMode` would turn off the fast path of torch's encoder, which treats padding otherwise.
    """
    return patch.object(F, "scaled_dot_product_attention", _by_heads)


def _by_heads(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *rest: Any, **how: Any
) -> torch.Tensor:
    parts = (query, key, value, attn_mask)
    is_plain = all(x is None or (type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested) for x in parts)
    heads = _heads_of(query) if is_plain else 1
    scores = query.shape[:-1].numel() * key.shape[-2] if heads > 1 else 0
    # In pieces, dropout would draw other numbers.
    if dropout_p or scores <= MOST_SCORES or any(heads % _heads_of(each) for each in parts):
        return _ATTENTION(*parts, dropout_p, *rest, **how)

    def part_for(tensor: Any, own: torch.Tensor) -> Any:
        return tensor if (count := _heads_of(tensor)) == 1 else tensor.index_select(-3, own // (heads // count))

    pieces = torch.arange(heads, device=query.device).split(max(MOST_SCORES * heads // scores, 1))
    return torch.cat([_ATTENTION(*(part_for(each, own) for each in parts), 0.0, *rest, **how) for own in pieces], -3)


def _heads_of(tensor: torch.Tensor | None) -> int:
    return tensor.shape[-3] if tensor is not None and tensor.dim() > 2 else 1
