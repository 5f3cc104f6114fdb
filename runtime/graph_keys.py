"""Tells which calls one CUDA graph can serve.

A graph works on the tensors inside an object, such as a static cache, where they lie. So its key has their
addresses, and it holds neither them nor the object.
"""

import enum
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .guards.backends import backend_settings
from .guards.snapshot import Contents
from .replay import graph_key, leaves_of
from .tensors.kinds import is_strided
from .tensors.tree import flatten

_KEYS = {tuple, bool, int, float, str, type(None), torch.dtype, torch.device}


class _Remembered(NamedTuple):
    contents: Contents
    key: Any
    watchers: list[Any]


class GraphKeys:
    """A cache has hundreds of parts. While it is replayed, it is quicker to see that none has changed."""

    def __init__(self, watched: Iterable[Any] = ()) -> None:
        """The caller starts again whenever one of the `watched` holders changes, so they are not looked at twice."""
        self._watched = {*map(id, watched)}
        self._remembered: dict[tuple[int, ...], _Remembered] = {}

    def of(self, args: Any, kwargs: Any, is_replayed: Callable[[Any], bool] = lambda _: False) -> Any:
        """Objects are remembered only for a key that is being replayed."""
        key, objects = graph_key(args, kwargs)
        key = key, backend_settings()
        if not objects:
            return key
        ids = (*map(id, objects),)
        if (known := self._remembered.get(ids)) and known.contents.holds():
            return key, known.key
        self._remembered.pop(ids, None)
        parts = flatten(objects, holders=(holders := []))
        # With their types, since 1 equals 1.0 and True. A frozen set keeps its hash.
        inside = frozenset([(*map(type, parts), *map(_key_of, parts))])
        if is_replayed((key, inside)) and all(hasattr(each, "__dict__") for each in objects):
            with suppress(TypeError):  # Without a weak reference, nothing would tell when to let its tensors go.
                watchers = [weakref.ref(each, lambda _: self._remembered.pop(ids, None)) for each in objects]
                contents = Contents(each for each in holders[1:] if id(each) not in self._watched)
                self._remembered[ids] = _Remembered(contents, inside, watchers)
        return key, inside


def tensors_in_objects(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return [part for part in flatten(graph_key(args, kwargs)[1]) if isinstance(part, torch.Tensor)]


def shares_memory(output: Any, args: Any, kwargs: Any) -> bool:
    """Whether the output holds a view of an argument. An argument itself, such as an encoder's output, is no view."""
    given = {id(x): x.untyped_storage().data_ptr() for x in leaves_of(args, kwargs)[0] if _is_dense(x) and x.numel()}
    returned = flatten(output, outside=(*map(id, graph_key(args, kwargs)[1]),))
    return any(
        x.untyped_storage().data_ptr() in given.values() for x in returned if _is_dense(x) and id(x) not in given
    )


def can_capture(device: int, args: Any, kwargs: Any) -> bool:
    """A graph would freeze a tensor on the host, an array, a callback or a generator."""
    parts = flatten((args, kwargs))
    return all(type(x) in _KEYS or _is_type(x) or (_is_dense(x) and x.device.index == device) for x in parts)


def _key_of(part: Any) -> Any:
    """The type alone stands for a part that cannot be captured."""
    if _is_dense(part):
        return part.data_ptr(), part.shape, part.stride(), part.dtype
    return part if type(part) in _KEYS or _is_type(part) else None


def _is_dense(part: Any) -> bool:
    return type(part) in (torch.Tensor, torch.nn.Parameter) and is_strided(part)


def _is_type(part: Any) -> bool:
    return isinstance(part, type | enum.Enum)
