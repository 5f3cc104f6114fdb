"""Watches what can change though `flatten` takes it for a leaf: classes, sets, arrays, callable or empty objects."""

from collections.abc import Callable, Collection
from types import MethodType, ModuleType
from typing import Any

import torch

from ..stand_in import is_stand_in
from ..tensors.tree import flatten
from .code import Binding, ReachableCode, constants_in, is_library, reachable_code

_WATCHED_ELSEWHERE = (torch.Tensor, torch.nn.Module, ModuleType)


class OpaqueParts:
    def __init__(
        self, values: list[Any], names: Collection[str], outside: tuple[int, ...], depth: int, most_bytes: float
    ) -> None:
        """`names` are the attributes that the code may read. Objects with the ids `outside` are not entered."""
        self.holders: list[Any] = []
        self.codes: list[ReachableCode] = []
        self.bindings: list[Binding] = []
        self._names, self._outside, self._depth = frozenset(names), outside, depth
        self._copies: list[tuple[Callable[[Any], Any], Any, Any]] = []
        self._seen, self._most_bytes = {*outside}, most_bytes
        self._look_among(flatten(values, holders=[], depth=depth, outside=outside))

    def holds(self) -> bool:
        """For the sets and arrays. The caller watches the `holders` and `bindings`."""
        return all(read(part) == copy for read, part, copy in self._copies)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def _look_among(self, parts: list[Any]) -> None:
        """A stand-in is left out, since it counts its calls."""
        for part in (x.__self__ if isinstance(x, MethodType) else x for x in parts):
            if id(part) not in self._seen and not isinstance(part, _WATCHED_ELSEWHERE) and not is_stand_in(part):
                self._seen.add(id(part))
                self._look_at(part)

    def _look_at(self, part: Any) -> None:
        kind = part if isinstance(part, type) else type(part)
        if isinstance(part, set):
            self._copies.append((frozenset, part, frozenset(part)))
        elif type(part).__name__ == "ndarray" and part.nbytes <= self._most_bytes:
            self._copies.append((kind.tobytes, part, part.tobytes()))
        elif not is_library(kind.__module__) and not kind.__module__.startswith("transformers."):
            self.bindings += constants_in(kind, self._names)
            if part is not kind and isinstance(held := getattr(part, "__dict__", None), dict):
                self.codes += [reachable_code(kind.__call__, (kind,))] if callable(part) else []
                self._look_among(flatten(held, holders=self.holders, depth=self._depth, outside=self._outside))
