"""A run's outputs, and how far another run's may lie from them.

The bound comes from the whole reference. It is run again with the result of every innermost module nudged by about one
rounding error, which shows how far such errors carry.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ...problems.tensors.tree import leaves, text_of
from .messages import Agreement

Outputs = dict[str, torch.Tensor]
_MARGIN = 4.0
_NUDGED_RUNS = 3
_FEW_ELEMENTS = 64
_NUDGES = {torch.float64: 2**-49, torch.float32: 2**-21, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_TF32_NUDGE = 2**-11


def outputs_of(result: Any) -> Outputs:
    """By path, as dense tensors on the CPU. A value that is no number stands as a digest of its text."""
    found = {}
    for path, leaf in leaves(result, "output"):
        if isinstance(leaf, int | float):
            leaf = torch.tensor(leaf)
        elif not isinstance(leaf, torch.Tensor):
            leaf = torch.tensor([*hashlib.sha256(text_of(leaf).encode()).digest()])
        dense = leaf.detach().to_dense().resolve_conj()
        found[path] = (torch.view_as_real(dense) if dense.is_complex() else dense).to("cpu", copy=True).contiguous()
    return found


class Distance(NamedTuple):
    """Both over the root mean square of the reference. For integers, both are the share that differs."""

    typical: float
    worst: float

    @classmethod
    def of(cls, got: torch.Tensor, expected: torch.Tensor) -> "Distance":
        if got.shape != expected.shape or not expected.numel():
            return cls(*[float(got.shape != expected.shape)] * 2)
        if not expected.is_floating_point():
            return cls(*[(got != expected).double().mean().item()] * 2)
        got, expected = got.double(), expected.double()
        same = (got == expected) | (got.isnan() & expected.isnan())
        error = (got - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        # A mask's fill value, which both have, must not widen the scale.
        sizes = expected.masked_fill(~expected.isfinite() | (same & (expected.abs() > 1e4)), 0)
        scale = sizes.square().mean().sqrt().item() or 1.0
        return cls(error.square().mean().sqrt().item() / scale, error.max().item() / scale)


class OutputCheck:
    def __init__(self, model: torch.nn.Module, run: Callable[[int], Any]) -> None:
        self._model, self._run = model, run
        self._usual: dict[str, Distance] | None = None

    def compare(self, got: Outputs, expected: Outputs, seed: int) -> Agreement:
        """What fails the usual bound gets one for its own seed: on these inputs a choice may hang on a rounding."""
        if wrong := next((x for x in got | expected if x not in got or x not in expected), None):
            return Agreement(fault=f"{wrong[:200]} is {'missing' if wrong in expected else 'one too many'}")
        if wrong := next((x for x in got if got[x].dtype != expected[x].dtype), None):
            return Agreement(fault=f"{wrong} is {got[wrong].dtype}, and not {expected[wrong].dtype}")
        if self._usual is None:
            self._usual = self._spread(expected, seed)
            return _agreement(got, expected, self._usual)
        found = _agreement(got, expected, self._usual)
        return _agreement(got, expected, self._spread(expected, seed)) if found.fault else found

    def _spread(self, expected: Outputs, seed: int) -> dict[str, Distance]:
        distances: dict[str, list[Distance]] = {path: [] for path in expected}
        for number in range(_NUDGED_RUNS):
            with _nudged(self._model, number):
                nudged = outputs_of(self._run(seed))
            for path in expected.keys() & nudged.keys():
                distances[path].append(Distance.of(nudged[path], expected[path]))
        spread = {}
        for path, tensor in expected.items():
            # A few numbers can stay put by chance, so they borrow from the other outputs of their type.
            alike = (
                [path]
                if tensor.numel() >= _FEW_ELEMENTS
                else [x for x in expected if expected[x].dtype == tensor.dtype]
            )
            last_rounding = _NUDGES.get(tensor.dtype, 0.0) / 2
            found = [Distance(last_rounding, 4 * last_rounding), *(each for x in alike for each in distances[x])]
            spread[path] = Distance(*(max(x for x in part if x < torch.inf) for part in zip(*found, strict=True)))
        return spread


def _agreement(got: Outputs, expected: Outputs, spread: dict[str, Distance]) -> Agreement:
    nearest, used = Agreement(), -1.0
    for path, tensor in expected.items():
        distance, usual = Distance.of(got[path], tensor), spread.get(path, Distance(0, 0))
        found = Agreement(error=min(distance.typical, 1e30), bound=_MARGIN * usual.typical)
        if distance.typical > _MARGIN * usual.typical or distance.worst > _MARGIN * usual.worst:
            figures = f"{distance.typical:.3g} of its size, and at worst {distance.worst:.3g}"
            allowed = f"{_MARGIN * usual.typical:.3g} and {_MARGIN * usual.worst:.3g}"
            return found.model_copy(update={"fault": f"{path} is off by {figures}. Rounding explains {allowed}"})
        if found.bound and found.error / found.bound > used:
            nearest, used = found, found.error / found.bound
    return nearest


@contextmanager
def _nudged(model: torch.nn.Module, seed: int) -> Iterator[None]:
    generators: dict[torch.device, torch.Generator] = {}  # Of their own, so that the model's draws stay the same.

    def nudge(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in _NUDGES or x.layout != torch.strided or not x.numel():
            return x
        in_tf32 = x.is_cuda and x.dtype == torch.float32 and isinstance(module, torch.nn.modules.conv._ConvNd)
        if x.device not in generators:
            generators[x.device] = torch.Generator(x.device).manual_seed(seed)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        noise = torch.empty_like(wide).uniform_(-1, 1, generator=generators[x.device])
        # In a wide type the order of a sum matters more than the last rounding, and its error follows the terms.
        size = wide.abs() + (wide.abs().median() if x.element_size() > 2 else 0)
        moved = wide + noise * size * (_TF32_NUDGE if in_tf32 else _NUDGES[x.dtype])
        return torch.empty_like(x).copy_(torch.where(moved.isfinite() & (x != 0), moved, wide))

    def hook(module: torch.nn.Module, _: Any, output: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: nudge(module, x), output)

    with ExitStack() as hooks:
        for module in model.modules():
            if not module._modules and not isinstance(module, torch.nn.Embedding | torch.nn.Identity):
                hooks.enter_context(module.register_forward_hook(hook))
        yield
