"""Kernels that kernelloop verified for a whole model. See README.md."""

import importlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .graphs import GraphedForward

__all__ = ["accelerate", "build", "graph_replays", "restore", "usage", "usage_by_target"]

_CONTENTS = json.loads(Path(__file__).with_name("model.json").read_text(encoding="utf-8"))
_TARGETS = {name: importlib.import_module(f".kernels.{name}.drop_in", __name__) for name in _CONTENTS["targets"]}


class Usage(NamedTuple):
    kernel_calls: int
    reference_calls: dict[str, int]
    """By cause."""


def accelerate(
    model: torch.nn.Module, *, any_shape: bool = False, frozen_weights: bool = False, cuda_graphs: bool = True
) -> torch.nn.Module:
    """Change `model` in place so that it runs the kernels, and return it. Its classes and `state_dict` stay.

    `any_shape` also lets kernels run on sizes outside the verified ranges. `frozen_weights` promises that no weight
    will change. `cuda_graphs=False` leaves out the graphs, if this export has any.
    """
    restore(model)
    for module in model.modules():
        if drop_in := next((each for each in _TARGETS.values() if each.fits(module)), None):
            drop_in.accelerate(module, any_shape=any_shape, frozen_weights=frozen_weights)
    if cuda_graphs and _CONTENTS["cuda_graphs"]:
        model.forward = GraphedForward(model)
    return model


def build() -> None:
    """Build and load every kernel now, so that no call has to wait for that."""
    for drop_in in _TARGETS.values():
        drop_in.build()


def usage_by_target(model: torch.nn.Module) -> dict[str, Any]:
    """Calls that a CUDA graph replays are not counted again."""
    return {name: drop_in.usage(model) for name, drop_in in _TARGETS.items()}


def usage(model: torch.nn.Module) -> Usage:
    """How many calls the kernels served, and why they passed the others on."""
    parts = usage_by_target(model).values()
    causes = sum((Counter(each.reference_calls) for each in parts), Counter())
    return Usage(sum(each.kernel_calls for each in parts), dict(causes))


def graph_replays(model: torch.nn.Module) -> int:
    forward: Any = vars(model).get("forward")
    return forward.replays if isinstance(forward, GraphedForward) else 0


def restore(model: torch.nn.Module) -> torch.nn.Module:
    """Undo `accelerate`, and return the model."""
    if isinstance(forward := vars(model).get("forward"), GraphedForward):
        forward.remove()
    for drop_in in _TARGETS.values():
        drop_in.restore(model)
    return model
