"""Keeps torch's fused attention kernels for a mask that is the same for all keys.

torch's kernels refuse such a mask for its strides, and it then computes all scores in fp32. Under `torch.compile`,
some versions of transformers make one for every encoder that was given no mask.
"""

from typing import Any

import torch
import torch.nn.functional as F

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def lift_query_masks(graph: torch.fx.GraphModule) -> None:
    """In a graph from Dynamo, attention gets no such mask. The rows of hidden queries are zeroed after it."""
    for node in graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs
        # Each kernel draws dropout in its own way.
        if given.get("dropout_p") or given.get("is_causal") or not _is_per_query(mask := given.get("attn_mask")):
            continue
        with graph.graph.inserting_before(node):
            unmasked = graph.graph.call_function(F.scaled_dot_product_attention, (), given | {"attn_mask": None})
            visible = graph.graph.call_method("narrow", (mask, -1, 0, 1))
        unmasked.meta = dict(node.meta)
        node.target, node.args, node.kwargs = torch.where, (visible, unmasked, 0), {}
    graph.recompile()


def _is_per_query(mask: Any) -> bool:
    example = mask.meta.get("example_value") if isinstance(mask, torch.fx.Node) else None
    if not isinstance(example, torch.Tensor) or example.dtype != torch.bool or example.dim() < 2:
        return False
    return type(stride := example.stride(-1)) is int and stride == 0
