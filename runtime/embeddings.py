"""Keeps torch's own kernel for an embedding's gradient in a compiled step.

Inductor adds that gradient up in an fp32 copy of the whole table, which is among the largest tensors of a step.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F

_PLAIN = {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}


def keep_embeddings(graph: torch.fx.GraphModule) -> None:
    """In a graph from Dynamo, those whose table trains in half precision become operators that Inductor only calls."""
    for node in graph.graph.find_nodes(op="call_function", target=F.embedding):
        given = inspect.signature(F.embedding).bind(*node.args, **node.kwargs).arguments
        table, padding = given["weight"].meta["example_value"], given.get("padding_idx")
        is_plain = all(given.get(name, usual) is usual for name, usual in _PLAIN.items())
        has_index = padding is None or (type(padding) is int and padding >= 0)
        if is_plain and has_index and table.requires_grad and table.element_size() == 2:
            node.args, node.kwargs = (given["weight"], given["input"], -1 if padding is None else padding), {}
            node.target = _operator()
    graph.recompile()


def _operator() -> Any:
    """All packages share it: its name is part of the key of compiled code, and so cannot depend on their place."""
    if not hasattr(torch.ops.kernelloop, "embedding"):
        for name, function in {"embedding": _embedding, "embedding_gradient": _gradient}.items():
            torch.library.custom_op(f"kernelloop::{name}", function, mutates_args=())
            torch.library.register_fake(f"kernelloop::{name}", function)
        torch.library.register_autograd("kernelloop::embedding", _backward, setup_context=_remember)
    return torch.ops.kernelloop.embedding.default


def _embedding(table: torch.Tensor, indices: torch.Tensor, padding: int) -> torch.Tensor:
    return torch.embedding(table, indices.contiguous(), padding).contiguous()


def _gradient(upstream: torch.Tensor, indices: torch.Tensor, rows: int, padding: int) -> torch.Tensor:
    return torch.ops.aten.embedding_dense_backward(upstream, indices, rows, padding, False)


def _remember(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.rows, ctx.padding = inputs[0].shape[0], inputs[2]
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, upstream: torch.Tensor) -> Any:
    return torch.ops.kernelloop.embedding_gradient(upstream, *ctx.saved_tensors, ctx.rows, ctx.padding), None, None
