"""Notices that a model has changed, in well under a microsecond for each part of it."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from ..tensors.tree import flatten
from .code import bindings_hold, reachable_code
from .hooks import HOOK_TABLES, global_hook_tables
from .modules import NOT_SETTINGS, codes_of, modules_of

_DEEPEST = 3
"""Reaches the layers of a cache that the model holds, and not all that a reference to a trainer leads to."""


class _Same:
    """Comparing two tensors fails, and so shows a change, unless they have just one element."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self.tensor


class Snapshot:
    """Of a model's settings, weights' places, children, classes, code and hooks."""

    def __init__(self, model: Any, counted: Iterable[torch.Tensor] = ()) -> None:
        """A write to one of the `counted` tensors is a change too."""
        holders, self._modules = holders_in(model), [*modules_of(model).values()]
        if self._modules:
            holders += global_hook_tables() + [vars(x)[name] for x in self._modules[1:] for name in HOOK_TABLES]
        self._empty, self._live = [x for x in holders if not x], [x for x in holders if x]
        self._copies = [_copy_of(each) for each in self._live]
        self._classes = [*map(type, self._modules)]
        codes = [code for x in self._modules for code in codes_of(x)] or [
            reachable_code(getattr(model, "__func__", model))
        ]
        self._bindings = [binding for code in {id(x): x for x in codes}.values() for binding in code.bindings]
        self.tensors = tensors_in(self._live)
        self._addresses = [(x, x.data_ptr()) for x in self.tensors]
        self._writes = [(x, x._version) for x in counted if not x.is_inference()]

    def holds(self) -> bool:
        """In plain loops, which for a few tensors are the quickest way."""
        try:
            for tensor, address in self._addresses:
                if tensor.data_ptr() != address:
                    return False
            for tensor, writes in self._writes:
                if tensor._version != writes:
                    return False
            if any(self._empty) or self._copies != self._live:
                return False
        except (RuntimeError, ValueError):
            return False
        return [*map(type, self._modules)] == self._classes and bindings_hold(self._bindings)

    def holds_but_for_tensors(self) -> bool:
        """Whether nothing has changed, but that tensors were written to, or replaced by others of their kind."""

        def kind(item: Any) -> Any:
            item = item.tensor if isinstance(item, _Same) else item
            return (item.shape, item.dtype, item.device) if isinstance(item, torch.Tensor) else id(item)

        before, now = ([*map(kind, items_in(each))] for each in (self._copies, self._live))
        return not any(self._empty) and before == now


def holders_in(model: Any) -> list[Any]:
    """The dicts and lists in which its modules keep weights, children and settings, their configs' included."""
    found: list[Any] = []
    modules = [*modules_of(model).values()]
    outside = tuple(map(id, modules))
    for module in modules:
        found += [vars(module), module._parameters, module._buffers, module._modules]
        for name, value in vars(module).items():
            if name not in NOT_SETTINGS and not isinstance(value, int | float | str | torch.Tensor | None):
                flatten(value, holders=found, depth=_DEEPEST, outside=outside)
    return list({id(each): each for each in found}.values())


def items_in(holders: Iterable[Any]) -> list[Any]:
    return [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]


def tensors_in(holders: Iterable[Any]) -> list[torch.Tensor]:
    plain = (x for x in items_in(holders) if type(x) in (torch.Tensor, torch.nn.Parameter))
    return list({id(x): x for x in plain if x.layout == torch.strided}.values())


def _copy_of(holder: Any) -> Any:
    def kept(item: Any) -> Any:
        return _Same(item) if isinstance(item, torch.Tensor) and item.numel() <= 1 else item

    if isinstance(holder, dict):
        return {key: kept(item) for key, item in holder.items()}
    return (deque if isinstance(holder, deque) else list)(map(kept, holder))
