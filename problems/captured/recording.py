"""Reads a folder that was recorded from a workload: several instances of one class, and calls whose sizes vary."""

import json
import math
import operator
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ...runtime.tensors.memory import writable
from ...runtime.tensors.tree import flatten, with_parts
from .folder import Capture
from .redraw import Resampler, resampler_of

RECORDING = "recording.json"
Size = dict[str, Any]
"""One size of a kind of call: `low` and `high`, and in `sum_of` the places of the sizes that it always added up to."""


class Recording(Capture):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._facts = json.loads((self._folder / RECORDING).read_bytes())
        self._resamplers: dict[tuple[str, torch.device], list[Resampler | None]] = {}

    def call(self, name: str, **free_sizes: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New arguments like those of a recorded call, at other sizes if any are given."""
        facts = self._facts["calls"][name]
        call, free_sizes = self.like_example(facts.get("like", name)), free_sizes or facts.get("sizes", {})
        if free_sizes:
            ranges = self._facts["kinds"][facts["kind"]]["sizes"]
            call = resized(call, facts["index"], all_sizes(ranges, free_sizes))
            self._draw_what_grew(call, facts.get("like", name), facts["index"])
        return tuple(call[0]), call[1]

    def _draw_what_grew(self, call: Any, name: str, index: int | None) -> None:
        """Repeated rows would hide a kernel that mixes them up, and count one row's bad luck many times."""
        if (key := (name, torch.get_default_device())) not in self._resamplers:
            self._resamplers[key] = [resampler_of(x) for x in flatten(self.example(name), index) if torch.is_tensor(x)]
        for tensor, draw in zip(filter(torch.is_tensor, flatten(call, index)), self._resamplers[key], strict=True):
            if draw and any(map(operator.gt, tensor.shape, draw.shape)):
                own = writable(tensor.detach())
                own.copy_(draw(own.shape))

    def random_shape(self, rng: random.Random) -> dict[str, Any]:
        name = rng.choice([name for name, facts in self._facts["calls"].items() if facts["resizable"]])
        facts = self._facts["calls"][name]
        return {"instance": facts["instance"], "call": name, **draw_sizes(self._facts["kinds"][facts["kind"]], rng)}


def draw_sizes(kind: dict[str, Any], rng: random.Random) -> dict[str, int]:
    """The ends of a range come often. All sizes at their largest together might not fit in memory."""
    free = {f"size{at}": x for at, x in enumerate(kind["sizes"]) if x["low"] < x["high"] and not x["sum_of"]}
    for _ in range(20):
        drawn = {
            name: rng.choice([x["low"], x["high"], *(_between(x, rng) for _ in range(3))]) for name, x in free.items()
        }
        elements = elements_of(kind["tensors"], all_sizes(kind["sizes"], drawn))
        if volume_of(drawn.values()) <= 4 * kind["largest"] and elements <= 4 * kind["most_elements"]:
            return drawn
    return {name: x["low"] for name, x in free.items()}


def volume_of(sizes: Iterable[Any]) -> int:
    """A float has a range too, but does not make a call larger."""
    return math.prod(max(abs(size), 1) for size in sizes if type(size) is int)


def elements_of(tensors: list[list[int]], sizes: list[Any]) -> int:
    """Each tensor is given as the places of its dimensions among the sizes. A square image has one size twice."""
    return sum(math.prod(sizes[at] for at in places) for places in tensors)


def _between(rule: Size, rng: random.Random) -> Any:
    """Over a wide range, each power of two is as likely."""
    low, high = rule["low"], rule["high"]
    if type(low) is not int:
        return rng.uniform(low, high)
    return round(low * (high / low) ** rng.random()) if 0 < 16 * low < high else rng.randint(low, high)


def all_sizes(ranges: list[Size], free_sizes: dict[str, int]) -> list[int]:
    own: list[Any] = [free_sizes.get(f"size{at}", rule["low"]) for at, rule in enumerate(ranges)]
    return [sum(own[other] for other in rule["sum_of"] or [at]) for at, rule in enumerate(ranges)]


def resized(call: Any, index: int | None, sizes: list[int]) -> Any:
    remaining = iter(sizes)
    made: dict[int, Any] = {}  # A tensor that is passed twice stays one.

    def at_sizes(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return made.setdefault(id(part), _at_shape(part, [next(remaining) for _ in part.shape]))
        return next(remaining) if type(part) is int or (type(part) is float and math.isfinite(part)) else part

    return with_parts(call, iter([*map(at_sizes, flatten(call, index))]), index)


def _at_shape(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Cut, or continued from its own start, which keeps indices and masks valid. Its order in memory stays."""
    if list(tensor.shape) == shape:
        return tensor
    order = list(range(tensor.dim())) if tensor.is_contiguous() else list(tensor.dim_order())
    gaps = None if tensor.permute(order).is_contiguous() else tensor.stride()
    for dim, size in enumerate(shape):
        whole = tensor
        tensor = whole.index_select(dim, torch.arange(size, device=whole.device) % max(whole.size(dim), 1))
        if tensor.dtype == torch.bool and dim == tensor.dim() - 1 and size:
            # A cut may leave only padding. Attention over nothing gives another answer in each of torch's kernels.
            tensor[..., -1] |= whole.any(-1) & ~tensor.any(-1)
    if gaps:
        like = torch.empty_strided(shape, gaps, dtype=tensor.dtype, device=tensor.device)
        writable(like).copy_(writable(tensor, like=like))
        return like
    return tensor.permute(order).contiguous().movedim(tuple(range(len(order))), tuple(order))
