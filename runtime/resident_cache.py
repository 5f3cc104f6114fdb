"""Lets a cache stay in its fixed buffers from step to step, while nothing but our own loop can look at it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .fixed_caches import CacheSlot, DecodingStep, find_step, with_cache
from .turns import in_turn


class ResidentCache:
    """A step is prepared first, and counts only once it is taken. Call its methods with `LOCK` held."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.is_contended = cache, False
        self._slot: CacheSlot | None = None
        self._last: DecodingStep | None = None
        """The last step that was taken, if the cache's own tensors do not hold it."""
        self._prepared: tuple[DecodingStep, Any] | None = None
        self._is_ahead = False
        """Whether the slot has begun a step that was not taken."""
        self._stream: Any = None

    def next_step(self, named: dict[str, Any]) -> DecodingStep | None:
        """`named` are like the last step's arguments, for one token more."""
        return self._last.following(named) if self._last else find_step(named)

    def prepare(self, step: DecodingStep, slot: CacheSlot, forward: Callable[..., Any]) -> None:
        if is_new := slot is not self._slot:
            self.leave()
            if (found := find_step(step.named)) is None:
                return
            slot.vacate()
            step, self._slot, slot.on_vacate = found, slot, self._make_way
            self._stream = torch.cuda.current_stream(step.device) if step.device.type == "cuda" else None
        self._is_ahead = True
        self._prepared = step, slot.call(step, forward, is_filled=not is_new)

    def take(self, named: dict[str, Any]) -> Any:
        """The output of the prepared step, if it has these very arguments. Otherwise None, and the cache is whole."""
        prepared, self._prepared = self._prepared, None
        if prepared is None or self._slot is None or _identities(prepared[0].named) != _identities(named):
            return self.leave()
        self._last, self._is_ahead = prepared[0], False
        return with_cache(prepared[1], self._slot.cache, self.cache)

    def leave(self, *, is_needed: bool = True) -> None:
        """Gives up the buffers. If it `is_needed`, the cache gets what they hold."""
        slot, last, self._slot, self._last, self._prepared = self._slot, self._last, None, None, None
        if slot:
            slot.on_vacate = None
        if slot and last and is_needed:
            # On the loop's own stream, where the new tensors will be used and freed.
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                in_turn(last.device.index, slot.hand_back, last, self._is_ahead)
            in_turn(last.device.index, lambda: None)

    def _make_way(self) -> None:
        self.is_contended = True
        self.leave()


def _identities(named: dict[str, Any]) -> list[Any]:
    return [*named, *map(id, named.values())]
