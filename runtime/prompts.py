"""Replays a prompt, the call that first fills a growing KV cache, from a CUDA graph.

The graph fills an empty cache of its own, and returns what that then holds. The caller's cache gets copies.
"""

from typing import Any, NamedTuple

import torch

from . import transformers_adapter as adapter
from .fixed_caches import with_cache
from .graphs import GraphedForward

MOST_TOKENS = 2048
"""A longer prompt keeps the GPU busy anyway, and its graph would hold much memory."""
_CACHE = "the caller's cache"


class PromptCall(NamedTuple):
    named: dict[str, Any]
    cache_name: str
    cache: adapter.EmptyCache


def find_prompt(named: dict[str, Any]) -> PromptCall | None:
    """None for any other call."""
    name = adapter.cache_name_in(named)
    tokens = next((named[x] for x in ("input_ids", "inputs_embeds") if named.get(x) is not None), None)
    if name is None or torch.is_grad_enabled() or not isinstance(tokens, torch.Tensor):
        return None
    empty = adapter.empty_cache(named[name]) if tokens.shape[:2].numel() <= MOST_TOKENS else None
    return None if empty is None else PromptCall(named, name, empty)


class GraphedPrompts(GraphedForward):
    """Its graphs are apart from those of the steps, so that prompts of many lengths never push a step's out."""

    most_graphs = 8

    @classmethod
    def beside(cls, graphs: GraphedForward) -> "GraphedPrompts":
        """It calls what they call."""
        prompts = cls(graphs.model, graphs.package).install(as_forward=False)
        prompts.previous = graphs.previous
        return prompts

    def serve(self, prompt: PromptCall) -> Any:
        named = {name: value for name, value in prompt.named.items() if name != prompt.cache_name}
        output, contents = self(prompt.cache_name, prompt.cache, **named)
        adapter.fill_cache(own := prompt.named[prompt.cache_name], contents)
        return with_cache(output, _CACHE, own)

    def reference(self, cache_name: str, empty: adapter.EmptyCache, /, **named: Any) -> Any:  # pyright: ignore
        """It changes none of its arguments, and returns only tensors and plain values."""
        cache = adapter.new_cache(empty, next(x.device for x in named.values() if isinstance(x, torch.Tensor)))
        output = super().reference(**named | {cache_name: cache})
        return with_cache(output, cache, _CACHE), adapter.contents_of(cache)

    def _may_be_seen_once(self, args: Any, kwargs: Any) -> bool:
        return True
