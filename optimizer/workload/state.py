"""Makes a run depend on its seed alone: seeds the workload's own generators, and undoes what earlier runs changed."""

import random
import re
import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ...problems.tensors.seeds import derive_seed
from ...runtime.guards.code import reachable_code
from ...runtime.guards.modules import NOT_SETTINGS
from ...runtime.guards.snapshot import TRAINING_STATE, holders_in, items_in, tensors_in
from ...runtime.tensors.kinds import same_bits
from ...runtime.tensors.memory import writable
from ...runtime.tensors.tree import flatten

_DEEPEST = 3
_NOT_STATE = NOT_SETTINGS - {"training"}
"""Hooks and stand-ins come and go between runs, and stay as they are."""
_TOOLS_OWN = re.compile(r"__|.*_\d+_c\d+$")
"""Dynamo puts globals of such names into the modules whose code it compiles, and that code needs them."""


def own_holders(model: torch.nn.Module, workload: ModuleType, folders: Iterable[Path]) -> list[Any]:
    """The dicts and lists that the model keeps its state in, and those of the user's own modules under `folders`."""
    starts = tuple(f"{folder}/" for folder in folders)
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sorted(sys.modules.items())}
    own = [x for x, file in files.items() if str(file).startswith(starts) and "-packages/" not in str(file)]
    found, outside = holders_in(model), tuple(map(id, model.modules()))
    found += [vars(sys.modules[name]) for name in own]
    named = [x for name in own for key, x in vars(sys.modules[name]).items() if not key.startswith("__")]
    flatten(named + reachable_code(workload.run).objects, holders=found, depth=_DEEPEST + 1, outside=outside)
    flatten([each for each in items_in(found) if isinstance(each, TRAINING_STATE)], holders=found, outside=outside)
    return list({id(each): each for each in found}.values())


def generators_in(holders: list[Any]) -> list[Any]:
    kinds = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
    return list({id(each): each for each in items_in(holders) if isinstance(each, kinds)}.values())


def seed_generators(generators: list[Any], seed: int) -> None:
    """Such as a module-level `default_rng(0)`. Processes that have made other numbers of runs then still agree."""
    for number, generator in enumerate(generators):
        own = derive_seed(seed, "own generator", number)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own % 2**32)


class SavedState:
    """What some holders hold now. With `values`, also what is in their tensors and arrays."""

    def __init__(self, holders: list[Any], *, values: bool, but: Iterable[torch.Tensor] = ()) -> None:
        left_out = {*map(id, but)}
        self._saved: list[tuple[Any, Any]] = [
            (each, dict(each) if isinstance(each, dict) else list(each)) for each in holders
        ]
        self._tensors = [
            (each, each.detach().clone()) for each in tensors_in(holders) if values and id(each) not in left_out
        ]
        weights = (each for each in tensors_in(holders) if values and each.is_leaf and each.requires_grad)
        self._gradients = [(each, each.grad if each.grad is None else each.grad.clone()) for each in weights]
        arrays = (each for each in items_in(holders) if values and isinstance(each, np.ndarray))
        self._arrays = [(each, each.copy()) for each in arrays if each.flags.writeable]

    @property
    def byte_count(self) -> int:
        return sum(before.nbytes for _, before in self._tensors)

    def restore(self) -> bool:
        """Returns whether anything had changed. Tensors are put back without a trace, so that guards stay valid."""
        changes = 0
        for holder, saved in self._saved:
            if isinstance(holder, dict):
                added = [x for x in holder.keys() - saved.keys() - _NOT_STATE if not _TOOLS_OWN.match(str(x))]
                replaced = [x for x in saved.keys() - _NOT_STATE if x not in holder or holder[x] is not saved[x]]
                for key in added:
                    del holder[key]
                for key in replaced:
                    holder[key] = saved[key]
                changes += len(added) + len(replaced)
            elif isinstance(holder, list | deque) and [*map(id, holder)] != [*map(id, saved)]:
                holder.clear()
                holder.extend(saved)
                changes += 1
        for tensor, before in self._tensors:
            if tensor.shape == before.shape and not same_bits(tensor, before):
                writable(tensor.data).copy_(writable(before, like=tensor))
                changes += 1
        for weight, gradient in self._gradients:
            weight.grad = gradient if gradient is None else gradient.clone()
        for array, before in self._arrays:
            changes += array.tobytes() != before.tobytes()
            array[...] = before
        return changes > 0
