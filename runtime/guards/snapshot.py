"""Notices that a model or an object has changed, in a few nanoseconds for each thing that it holds."""

import functools
import gc
import math
import operator
from collections.abc import Iterable
from itertools import chain, compress, filterfalse, starmap
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ..tensors.kinds import is_strided
from ..tensors.tree import flatten
from .code import ReachableCode, bindings_hold, is_constant, reachable_code
from .dict_versions import DictVersions, has_version
from .hooks import HOOK_TABLES, global_hook_tables
from .modules import NOT_SETTINGS, codes_of, modules_of
from .opaque import OpaqueParts

_DEEPEST = 3
"""Reaches the layers of a cache that the model holds, and not all that a reference to a trainer leads to."""
TRAINING_STATE = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_SMALL_ARRAY_BYTES = 4096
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

    def are_identical(self) -> bool:
        """False too where an item that can change was replaced by an equal one, such as a new empty list."""
        marks, nested = self._nested
        now = chain.from_iterable(starmap(self._read, self._batches))
        return all(map(operator.is_, nested, compress(now, marks)))

    @functools.cached_property
    def _nested(self) -> tuple[list[bool], list[Any]]:
        marks = [*map(_has_equals, items := items_in(self._items))]
        return marks, [*compress(items, marks)]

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
                # A write may have put back what was there. An equal list has no version, so it is compared each time.
                if self._dicts.are_identical():
                    self._known_versions = now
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

    def __init__(self, model: Any, counted: Iterable[torch.Tensor] | None = None) -> None:
        """`counted` is for a graph or a kernel, which may keep values. Only then are large arrays compared."""
        self._modules = [*modules_of(model).values()]
        self._classes = [*map(type, self._modules)]
        codes = [x for each in self._modules for x in codes_of(each)]
        codes = codes or [reachable_code(getattr(model, "__func__", model))]
        opaque = _opaque_parts(codes, self._modules, _SMALL_ARRAY_BYTES if counted is None else math.inf)
        hooks = [vars(module)[name] for module in self._modules[1:] for name in HOOK_TABLES]
        super().__init__([*holders_in(model), *hooks, *(global_hook_tables() if self._modules else ())], counted or ())
        codes += opaque.codes
        bindings = [*opaque.bindings, *(x for code in codes for x in code.bindings)]
        self._bindings = [*{(id(x[1]), x[2]): x for x in bindings}.values()]
        named, outside = _named_in(codes, self._modules)
        parts = flatten(named, holders=(found := []), depth=_DEEPEST + 1, outside=outside)
        holders = {id(each): each for each in (*found[1:], *opaque.holders)}
        # A graph or a kernel takes the value of such a tensor, and not its place.
        on_host = [x for x in (*parts, *items_in(opaque.holders)) if torch.is_tensor(x) and x.is_cpu]
        self._beyond = [Contents(holders.values(), on_host)] * bool(holders or on_host) + [opaque] * opaque.has_copies

    def holds(self) -> bool:
        return super().holds() and self._rest_holds()

    def holds_but_for_tensors(self) -> bool:
        return super().holds_but_for_tensors() and self._rest_holds()

    def _rest_holds(self) -> bool:
        return self.has_its_code() and (not self._beyond or all(each.holds() for each in self._beyond))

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


def _named_in(codes: list[ReachableCode], modules: list[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The globals, and the ids of what is not to be entered.

    transformers' registries are left out, since they change when any model is built or compiled.
    """
    objects = (each for code in codes for each in code.objects)
    named = {id(each): each for each in objects if not type(each).__module__.startswith("transformers.")}
    return [*named.values()], (*map(id, modules), *(key for key, x in named.items() if isinstance(x, TRAINING_STATE)))


def _opaque_parts(codes: list[ReachableCode], modules: list[Any], most_bytes: float) -> OpaqueParts:
    """Among the globals and the settings that the code names."""
    names, (named, outside) = {name for code in codes for name in code.names}, _named_in(codes, modules)
    held = [x for module in modules for name, x in vars(module).items() if name in names and name not in NOT_SETTINGS]
    outside += tuple(id(each) for each in held if isinstance(each, TRAINING_STATE))
    return OpaqueParts(
        [*held, *(x for x in named if not isinstance(x, type))], names, outside, _DEEPEST + 1, most_bytes
    )


def items_in(holders: Iterable[Any]) -> list[Any]:
    return [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]


def tensors_in(holders: Iterable[Any]) -> list[torch.Tensor]:
    plain = (x for x in items_in(holders) if type(x) in (torch.Tensor, torch.nn.Parameter))
    return list({id(x): x for x in plain if is_strided(x)}.values())


def _items_of(*holders: Any) -> list[Any]:
    return items_in(holders)


def _collector_sees(holder: Any) -> bool:
    return len(gc.get_referents(holder)) >= len(holder)


def _has_equals(item: Any) -> bool:
    """Whether another object can equal it now, and differ later."""
    is_fixed = is_constant(item) or isinstance(item, _Same | torch.Tensor | torch.Size | torch.device)
    return not is_fixed and type(item).__eq__ is not object.__eq__
