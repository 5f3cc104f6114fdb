"""Widens the recorded ranges of sizes, so that a kernel is verified for a longer context or a larger batch as well."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...problems.captured.recording import Size
from ...problems.tensors.dispatch import named_arguments
from ...problems.tensors.flops import attention_scores, flops_of

LARGEST_SIZE = 8192
"""Or four times the recorded one, if that is more."""
_SMALL_SIZE, _LARGEST_SMALL_SIZE = 16, 128
"""A size that stayed small is a batch or the like, and not a length."""
_OVER_RECORDED, _OVER_ITS_COST = 4, 2
_INDEXING = ("embedding", "index", "gather", "scatter", "take", "nll_loss")


class Cost(NamedTuple):
    """Of one call. A time would make the ranges depend on how busy the machine was."""

    moved_bytes: int
    flops: int


_AFFORDABLE = {"cpu": Cost(2**26, 3 * 10**8), "cuda": Cost(2**30, 25 * 10**10)}
"""A verdict makes each call some tens of times, and in fp64, which takes some 16 times the memory of its tensors."""


class Metered(TorchDispatchMode):
    """Counts what a call costs. It tries each index on the CPU first: on a GPU, a bad one would end the process."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost(0, 0)
        self.has_raced = False
        """Whether it wrote several values to one place, of which any may stay."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
        if func.overloadpacket.__name__.startswith(_INDEXING) and any(x.is_cuda for x in given):
            on_cpu, keywords = tree_map_only(torch.Tensor, _indices_on_cpu, (args, kwargs))
            func(*on_cpu, **keywords)
        output = func(*args, **kwargs)
        self.has_raced |= _writes_twice(func, args, kwargs)
        if not func.is_view:
            made = [x for x in tree_leaves(output) if isinstance(x, torch.Tensor)]
            moved = sum(x.numel() * x.element_size() for x in given + made) + _score_bytes(func, args)
            self.cost = Cost(self.cost.moved_bytes + moved, self.cost.flops + flops_of(func, args, kwargs, output))
        return output


def stretched(ranges: list[Size], cost_at: Callable[[dict[str, int]], Cost | None], device: str) -> list[Size]:
    """Each size that varied goes down to 1, and up while its call stays affordable, with the others at their lowest.

    `cost_at` takes free sizes by name, and gives None where the module refuses them.
    """
    free, lows = {x: rule for x, rule in _free(ranges).items() if type(rule["low"]) is int}, ends_of(ranges)[0]
    for name in free:
        if lows[name] > 1 and cost_at(lows | {name: 1}):
            lows[name] = 1
    highs = {
        name: _highest(rule["high"], lambda size, name=name: cost_at(lows | {name: size}), _AFFORDABLE[device])
        for name, rule in free.items()
    }
    own = [{**rule} for rule in ranges]
    for name in free:
        own[int(name.removeprefix("size"))] |= {"low": lows[name], "high": highs[name]}
    for rule in own:
        parts: list[int] = rule["sum_of"]
        rule |= {end: sum(own[at][end] for at in parts) for end in ("low", "high") if parts}
    return own


def ends_of(ranges: list[Size]) -> list[dict[str, int]]:
    """All free sizes at their lowest, and then each alone at its highest."""
    free = _free(ranges)
    lows = {name: rule["low"] for name, rule in free.items()}
    return [lows, *(lows | {name: rule["high"]} for name, rule in free.items())]


def _free(ranges: list[Size]) -> dict[str, Size]:
    return {f"size{at}": rule for at, rule in enumerate(ranges) if rule["low"] < rule["high"] and not rule["sum_of"]}


def _highest(recorded: int, cost_at: Callable[[int], Cost | None], affordable: Cost) -> int:
    if recorded < 1 or (cost := cost_at(recorded)) is None:
        return recorded
    limits = [max(most, _OVER_ITS_COST * own) for most, own in zip(affordable, cost, strict=True)]
    high = recorded
    largest = _LARGEST_SMALL_SIZE if recorded <= _SMALL_SIZE else max(LARGEST_SIZE, _OVER_RECORDED * recorded)
    while (size := 1 << high.bit_length()) <= largest:
        if (cost := cost_at(size)) is None or any(own > most for own, most in zip(cost, limits, strict=True)):
            break
        high = size
    return high


def _score_bytes(func: Any, args: Any) -> int:
    """A fused attention never writes its scores, but the truth does."""
    return scores * args[0].element_size() if (scores := attention_scores(func, args)) else 0


def _writes_twice(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.overloadpacket.__name__.removesuffix("_") not in ("index_copy", "index_put"):
        return False
    named = named_arguments(func, args, kwargs)
    indices = [x for x in named.get("indices") or [named["index"]] if x is not None]
    is_filled = "values" in named and named["values"].numel() <= 1
    has_mask = any(x.dtype in (torch.bool, torch.uint8) for x in indices)
    if named.get("accumulate") or is_filled or has_mask or not all(x.numel() for x in indices):
        return False
    places = torch.tensor(0)
    for index in (x.cpu().long() for x in indices):
        places = places * (index.max() - index.min() + 1) + index - index.min()
    return len(places.unique()) < places.numel()


def _indices_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="cpu") if tensor.is_floating_point() else tensor.cpu()
