"""Notices that a module or an object has changed, in well under a microsecond for each part of it."""

from collections.abc import Iterable
from typing import Any

import torch

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


class _Same:
    """Comparing two tensors fails, and so shows a change, unless they have just one element."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return other is self._tensor


class Snapshot:
    def __init__(self, holders: Iterable[Any], counted: Iterable[torch.Tensor] = ()) -> None:
        """`holders` are dicts and lists. A write to one of the `counted` tensors is a change too."""
        self._live = list(holders)
        self._copies = [_copy_of(each) for each in self._live]
        items = (item for each in self._live for item in (each.values() if isinstance(each, dict) else each))
        self.tensors = [x for x in items if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided]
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
            return self._copies == self._live
        except (RuntimeError, ValueError):
            return False


def holders_in(model: Any) -> list[dict[str, Any]]:
    """Where its modules keep settings, weights, children and hooks, and where their configs keep settings."""
    found = {}
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        own = vars(module)
        configs = [
            vars(x) for x in own.values() if getattr(x, "__dict__", None) and not (callable(x) or torch.is_tensor(x))
        ]
        hooks = [own[name] for name in _HOOKS if module is not model]
        found |= {id(each): each for each in (own, *filter(None, map(own.get, _MODULE_PARTS)), *hooks, *configs)}
    return list(found.values())


def _copy_of(holder: Any) -> Any:
    def kept(item: Any) -> Any:
        return _Same(item) if isinstance(item, torch.Tensor) and item.numel() <= 1 else item

    return {key: kept(item) for key, item in holder.items()} if isinstance(holder, dict) else [*map(kept, holder)]
