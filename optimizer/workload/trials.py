"""Finds out which changes to a recorded call its module puts up with."""

import copy
import operator
import random
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...problems.captured.recording import Size, all_sizes, draw_sizes, resized
from ...problems.captured.redraw import redrawer
from ...problems.captured.storage import pack, unpack
from ...runtime.tensors.kinds import same_bits
from ...runtime.tensors.tree import attributes, clone_tensors, describe, flatten, map_tensors, objects_among, tensors
from .stretching import Cost, Metered, ends_of
from .targets import ModuleGroup

_QUICK_TO_START = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's attention takes a tenth of a second to plan for each new shape."""


class CallTrial:
    """One call of one instance."""

    def __init__(self, group: ModuleGroup, path: str, call: Any) -> None:
        self._module, self.index, self._call = group.instances[path], group.index_of[path], call
        self._autocast = group.autocast
        self._usual: dict[str, torch.Tensor] | None = None

    def without_other_layers(self) -> Any:
        """A cache's other layers are taken out, or else emptied, unless the result shows that they are read.

        Each of them would be drawn, passed and compared in every call, and that work blurs the time of a quick one.
        """
        if self.index is None or not (before := self._result(self._call)):
            return self._call
        own = {id(part) for part in flatten(self._call, self.index)}
        emptied = map_tensors(lambda x: x if id(x) in own else x.new_empty(0), self._call)
        for trimmed in (_without_other_entries(emptied, self.index), emptied):
            if _are_equal(before, self._result(trimmed) or {}):
                self._call = trimmed
                break
        return self._call

    def gives_the_same_as(self, settings: dict[str, int], index: int) -> bool:
        self._usual = self._usual or self._result(self._call)
        other = self._result(_with_entry_moved(self._call, self.index or 0, index), settings, index)
        return self._usual is not None and other is not None and _are_equal(self._usual, other)

    def takes_redrawn(self) -> bool:
        structure, examples = pack(self._call)
        return self._result(unpack(structure, redrawer(examples)())) is not None

    def takes_other_sizes(self, kind: dict[str, Any]) -> bool:
        tried = [*ends_of(kind["sizes"]), *(draw_sizes(kind, random.Random(seed)) for seed in range(3))]
        return bool(tried[0]) and all(self.cost_at(kind["sizes"], sizes) for sizes in tried)

    def cost_at(self, ranges: list[Size], free_sizes: dict[str, int]) -> Cost | None:
        """None if it fails at those sizes, or if the indices that are repeated to fill them make it race."""
        try:
            call = self._at(ranges, free_sizes)
        except (RuntimeError, IndexError):
            return None
        meter = Metered()
        return None if self._result(call, meter=meter) is None or meter.has_raced else meter.cost

    def tensors_at(self, ranges: list[Size], free_sizes: dict[str, int]) -> list[str]:
        """Such as `float32[1, 4096]`, by which feedback names the call."""
        return [describe(each) for each in tensors(self._at(ranges, free_sizes)).values() if each.numel()]

    def _at(self, ranges: list[Size], free_sizes: dict[str, int]) -> Any:
        return resized(clone_tensors(self._call), self.index, all_sizes(ranges, free_sizes))

    def _result(
        self, call: Any, settings: dict[str, int] | None = None, index: int | None = None, meter: Metered | None = None
    ) -> dict[str, torch.Tensor] | None:
        """None if it fails. The module is a copy that shares its parameters, so that its state does not move."""
        module = copy.deepcopy(self._module, {id(each): each for each in self._module.parameters()})
        for name, value in (settings or {}).items():
            holder, _, last = name.rpartition(".")
            setattr(operator.attrgetter(holder)(module) if holder else module, last, value)
        args, kwargs = clone_tensors(call, index=index)
        torch.manual_seed(0)
        try:
            with self._as_recorded(), sdpa_kernel(_QUICK_TO_START), meter or nullcontext():
                output = module.forward(*args, **kwargs)
            return tensors(output, outside=(*map(id, objects_among(args, kwargs)),))
        except Exception:
            return None

    def _as_recorded(self) -> Any:
        device = "cuda" if any(x.is_cuda for x in tensors(self._call).values()) else "cpu"
        return torch.autocast(device, getattr(torch, self._autocast)) if self._autocast else nullcontext()


def _without_other_entries(call: Any, index: int) -> Any:
    """With None for them in each list of an object. The first stays, since a cache is asked for its length there."""
    for holder in objects_among(*(call := clone_tensors(call))):
        for entries in attributes(holder).values():
            if isinstance(entries, list) and index < len(entries):
                entries[1:] = [each if at == index else None for at, each in enumerate(entries[1 : index + 1], 1)]
    return call


def _with_entry_moved(call: Any, index: int, to: int) -> Any:
    """In each list of an object, two entries have changed places. Lists that are still too short are filled up."""
    call, holders = copy.deepcopy(call, {id(x): x for x in tensors(call).values()}), []
    for each in objects_among(*call):
        flatten(each, holders=holders)
    for entries in (each for each in holders if isinstance(each, list) and index < len(each)):
        entries += [copy.deepcopy(entries[index]) for _ in range(len(entries), to + 1)]
        entries[index], entries[to] = entries[to], entries[index]
    return call


def _are_equal(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(same_bits(one[path], other[path]) for path in one)
