"""Copies that a kernel cannot tell from their originals, and results laid out as the reference's are."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .agreement import leaves

Orders = dict[int, tuple[int, ...]]
"""For some leaves of a result, by position: their dimensions from the outermost in memory to the innermost."""
DROP_IN_ATTRIBUTES = ("forward", "kernel_drop_in")
"""Where a module holds its drop-in. The second is there if Hugging Face's `kernels` made it."""


def copied(value: Any) -> Any:
    """`deepcopy` alone refuses tensors that are part of an autograd graph."""
    tensors = [leaf for _, leaf in leaves(value, "") if isinstance(leaf, torch.Tensor)]
    return copy.deepcopy(value, {id(x): _copy_of(x) for x in tensors})


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, alignment and conjugate bit, which a kernel may depend on."""
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.detach().clone()
    before = min(int(tensor.storage_offset()), tensor.data_ptr() % 16 // tensor.element_size())
    size = before + 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    stored = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
    memory = stored.as_strided((size,), (1,), tensor.storage_offset() - before).clone()
    like = memory.as_strided(tensor.shape, tensor.stride(), before)
    return like.conj() if tensor.is_conj() else like


def without_drop_ins(model: Any, shared: dict[int, Any] | None = None) -> Any:
    """A copy, with the `shared` tensors by id in place of its own.

    Hooks on the module itself run around the drop-in, so they must not run inside it too.
    """
    if not isinstance(model, torch.nn.Module):
        return model
    held = (vars(each).get(name) for each in model.modules() if _has_stand_in(each) for name in DROP_IN_ATTRIBUTES)
    stand_ins = dict.fromkeys(map(id, filter(None, held)))
    bare = copy.copy(model)
    bare._forward_hooks, bare._forward_pre_hooks = type(model._forward_hooks)(), type(model._forward_pre_hooks)()
    bare = copy.deepcopy(bare, stand_ins | (shared or {}))
    for module in bare.modules():
        if vars(module).get("forward", ...) is None:
            del module.forward
    return bare


def _has_stand_in(module: torch.nn.Module) -> bool:
    """From this export or another. What times a module from outside wraps its `forward` too."""
    forward = vars(module).get("forward")
    return hasattr(getattr(forward, "__wrapped__", forward), "kernel_calls") or "kernel_drop_in" in vars(module)


def orders_to_restore(got: Any, expected: Any) -> Orders:
    """A verdict lets strides differ, but the caller may go on to `.view` the result."""
    dense = {
        place: (ours, order)
        for place, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(expected), strict=False))
        if isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor) and theirs.layout == torch.strided
        if ours.dim() == theirs.dim() and theirs.permute(order := tuple(theirs.dim_order())).is_contiguous()
    }
    return {place: order for place, (ours, order) in dense.items() if not ours.permute(order).is_contiguous()}


def in_orders(output: Any, orders: Orders) -> Any:
    found, structure = tree_flatten(output)
    for place, order in orders.items():
        found[place] = found[place].permute(order).contiguous().movedim(tuple(range(len(order))), order)
    return tree_unflatten(found, structure)
