"""Attention in a wide type. torch has no fused kernel for that: it holds all scores, and may differ on empty rows."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _disable_current_modes

MOST_SCORES = 2**26
_ATTENTION: Any = F.scaled_dot_product_attention


class WideAttention:
    """Stands in for torch's attention. A large call is made for a few heads at a time.

    An empty row is a query from which the mask hides every key, as in left padding. torch gives it zeros, but cuDNN in
    torch 2.11 lets it see all keys. That is no rounding, so it must not count as the reference's error.
    """

    def __init__(self, half: torch.dtype | None = None) -> None:
        """Empty rows get what torch's kernel for `half` gives them. Without one, they get zeros."""
        self._half = half
        self.has_filled_rows = False
        """Whether an empty row got more than zeros."""

    def applied(self) -> AbstractContextManager[Any]:
        """A `TorchFunctionMode` would turn off the fast path of torch's encoder, which treats padding otherwise."""
        return patch.object(F, "scaled_dot_product_attention", self._attention)

    def _attention(
        self, query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *rest: Any, **how: Any
    ) -> torch.Tensor:
        parts = (query, key, value, attn_mask)
        is_plain = all(x is None or (type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_nested) for x in parts)
        if dropout_p or not is_plain:  # In pieces, or twice, dropout would draw other numbers.
            return _ATTENTION(*parts, dropout_p, *rest, **how)
        output = _by_heads(parts, rest, how)
        if self._half is None or attn_mask is None or attn_mask.dtype != torch.bool:
            return output
        with _disable_current_modes():
            if not (is_empty := ~attn_mask.any(-1, keepdim=True)).any():
                return output
            native = _ATTENTION(*(x.detach().to(self._half) for x in parts[:3]), attn_mask, 0.0, *rest, **how)
            if not native.where(is_empty, 0).any():
                return output
        self.has_filled_rows = True
        return torch.where(is_empty, native.to(output.dtype), output)


def _by_heads(parts: tuple[Any, ...], rest: tuple[Any, ...], how: dict[str, Any]) -> torch.Tensor:
    query, key, *_ = parts
    heads = _heads_of(query)
    scores = query.shape[:-1].numel() * key.shape[-2] if heads > 1 else 0
    if scores <= MOST_SCORES or any(heads % _heads_of(each) for each in parts):
        return _ATTENTION(*parts, 0.0, *rest, **how)

    def part_for(tensor: Any, own: torch.Tensor) -> Any:
        return tensor if (count := _heads_of(tensor)) == 1 else tensor.index_select(-3, own // (heads // count))

    pieces = torch.arange(heads, device=query.device).split(max(MOST_SCORES * heads // scores, 1))
    return torch.cat([_ATTENTION(*(part_for(each, own) for each in parts), 0.0, *rest, **how) for own in pieces], -3)


def _heads_of(tensor: torch.Tensor | None) -> int:
    return tensor.shape[-3] if tensor is not None and tensor.dim() > 2 else 1
