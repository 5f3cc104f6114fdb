"""Notices that a model or an object has changed, in a few nanoseconds for each thing that it holds."""

import gc
import operator
from collections.abc import Iterable
from itertools import filterfalse, starmap
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..tensors.kinds import is_strided
from ..tensors.tree import flatten
from .code import ReachableCode, bindings_hold, reachable_code
from .dict_versions import DictVersions, has_version
from .hooks import HOOK_TABLES, global_hook_tables
from .modules import NOT_SETTINGS, codes_of, modules_of

_DEEPEST = 3
"""Reaches the layers of a cache that the model holds, and not all that a reference to a trainer leads to."""
TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_BATCH = 32
"""So many holders are read at once. One list of all would grow and shrink the heap in every call."""
_address_of, version_of = torch.Tensor.data_ptr, operator.attrgetter("_version")


class _Same:
    """Stands for a tensor of one element, whose `==` would compare values."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return other is self.item


class _Items:
    """What some dicts and lists hold."""

    def __init__(self, holders: list[Any]) -> None:
        self._empty = [each for each in holders if not each]
        full = [each for each in holders if each]
        # The collector lists them twice as fast as a loop, in the versions of Python where it sees them all.
        self._read = gc.get_referents if all(map(_collector_sees, full)) else _items_of
        self._batches = [tuple(full[at : at + _BATCH]) for at in range(0, len(full), _BATCH)]
        # Comparing two larger tensors raises, and so shows a change.
        self._items = [
            [_Same(x) if torch.is_tensor(x) and (is_lazy(x) or x.numel() <= 1) else x for x in self._read(*batch)]
            for batch in self._batches
        ]

    def are_same(self) -> bool:
        return not any(self._empty) and all(map(operator.eq, self._items, starmap(self._read, self._batches)))

    def are_same_but_for_tensors(self) -> bool:
        def kind(item: Any) -> Any:
            item = item.item if isinstance(item, _Same) else item
            return (item.shape, item.dtype, item.device) if torch.is_tensor(item) and not is_lazy(item) else id(item)

        before, now = items_in(self._items), items_in(starmap(self._read, self._batches))
        return not any(self._empty) and [*map(kind, before)] == [*map(kind, now)]


class Contents:
    """What some dicts and lists hold, and where the tensors among that lie."""

    def __init__(self, holders: Iterable[Any], counted: Iterable[torch.Tensor] = ()) -> None:
        """A write to one of the `counted` tensors is a change too."""
        self.holders = list(holders)
        dicts = [*filter(has_version, self.holders)]
        self._dict_versions = DictVersions(dicts).read if dicts else bytes
        self._known_versions = self._dict_versions()
        self._dicts, self._others = _Items(dicts), _Items([*filterfalse(has_version, self.holders)])
        self.tensors = tensors_in(self.holders)
        self._addresses = [*map(_address_of, self.tensors)]
        self._counted = [each for each in counted if not (is_lazy(each) or each.is_inference())]
        self._versions = [*map(version_of, self._counted)]

    def holds(self) -> bool:
        """Each call of a model pays for this, so all its loops run in C."""
        try:
            if (now := self._dict_versions()) != self._known_versions:
                if not self._dicts.are_same():
                    return False
                self._known_versions = now  # A write may have put back what was there.
            is_in_place = self._others.are_same() and self._addresses == [*map(_address_of, self.tensors)]
            return is_in_place and self.is_unwritten()
        except (RuntimeError, ValueError):
            return False

    def is_unwritten(self) -> bool:
        return self._versions == [*map(version_of, self._counted)]

    def holds_but_for_tensors(self) -> bool:
        """Whether nothing has changed, but that tensors were written to, or replaced by others of their kind."""
        return self._dicts.are_same_but_for_tensors() and self._others.are_same_but_for_tensors()


class Snapshot(Contents):
    """Of a model's settings, weights' places, children, classes, code and hooks, and the globals that it names."""

    def __init__(self, model: Any, counted: Iterable[torch.Tensor] = ()) -> None:
        self._modules = [*modules_of(model).values()]
        hooks = [vars(module)[name] for module in self._modules[1:] for name in HOOK_TABLES]
        super().__init__([*holders_in(model), *hooks, *(global_hook_tables() if self._modules else ())], counted)
        self._classes = [*map(type, self._modules)]
        codes = [x for each in self._modules for x in codes_of(each)]
        codes = codes or [reachable_code(getattr(model, "__func__", model))]
        self._bindings = [*{(id(x[1]), x[2]): x for code in codes for x in code.bindings}.values()]
        named = _holders_named_in(codes, self._modules)
        self._named = Contents(named) if named else None

    def holds(self) -> bool:
        return super().holds() and self.has_its_code() and (self._named is None or self._named.holds())

    def has_its_code(self) -> bool:
        return [*map(type, self._modules)] == self._classes and bindings_hold(self._bindings)


def holders_in(model: Any) -> list[Any]:
    """The dicts and lists in which its modules keep weights, children and settings, their configs' included."""
    found: list[Any] = []
    modules = [*modules_of(model).values()]
    outside = tuple(map(id, modules))
    held: dict[int, Any] = {}
    for module in modules:
        # TorchScript keeps these in C++. It counts as foreign code, so nothing that we serve depends on them.
        found += [
            x for x in (vars(module), module._parameters, module._buffers, module._modules) if isinstance(x, dict)
        ]
        held |= {id(value): value for name, value in vars(module).items() if name not in NOT_SETTINGS}
    # A model may hold its optimizer, which changes in every step and never in a call.
    outside += tuple(id(each) for each in held.values() if isinstance(each, TRAINING_STATE))
    flatten([*held.values()], holders=(inner := []), depth=_DEEPEST + 1, outside=outside)
    return list({id(each): each for each in found + inner[1:]}.values())


def _holders_named_in(codes: list[ReachableCode], modules: list[Any]) -> list[Any]:
    """But for transformers' registries, which change when any model is built or compiled."""
    objects = (each for code in codes for each in code.objects)
    named = {id(each): each for each in objects if not type(each).__module__.startswith("transformers.")}
    outside = (*map(id, modules), *(key for key, each in named.items() if isinstance(each, TRAINING_STATE)))
    flatten([*named.values()], holders=(found := []), depth=_DEEPEST + 1, outside=outside)
    return list({id(each): each for each in found[1:]}.values())


def items_in(holders: Iterable[Any]) -> list[Any]:
    return [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]


def tensors_in(holders: Iterable[Any]) -> list[torch.Tensor]:
    plain = (x for x in items_in(holders) if type(x) in (torch.Tensor, torch.nn.Parameter))
    return list({id(x): x for x in plain if is_strided(x)}.values())


def _items_of(*holders: Any) -> list[Any]:
    return items_in(holders)


def _collector_sees(holder: Any) -> bool:
    return len(gc.get_referents(holder)) >= len(holder)
