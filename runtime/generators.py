"""The state of torch's generators, and of the others that a model could draw from."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def torch_generators(device: int | None) -> list[torch.Generator]:
    return [torch.default_generator, *([] if device is None else [torch.cuda.default_generators[device]])]


def states_of(generators: Iterable[torch.Generator]) -> list[torch.Tensor]:
    return [each.get_state() for each in generators]


@contextmanager
def at_states(generators: list[torch.Generator], states: list[torch.Tensor] | None = None) -> Iterator[None]:
    """Draws from these states, or from the present ones, and then puts the present ones back."""
    present = states_of(generators)
    try:
        for generator, state in zip(generators, states or (), strict=False):
            generator.set_state(state)
        yield
    finally:
        for generator, state in zip(generators, present, strict=True):
            generator.set_state(state)


def is_host_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    is_numpys = numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState)
    is_torchs = isinstance(value, torch.Generator) and value.device.type == "cpu"
    return is_numpys or is_torchs or type(value) is random.Random


def host_state(others: Iterable[Any]) -> list[Any]:
    """Changes with any draw on the host: by torch, `random` or numpy, or from one of the `others`."""
    numpy = sys.modules.get("numpy.random")
    shared = [torch.default_generator, random, *([numpy] if numpy else [])]
    return [_state_of(each) for each in (*shared, *others)]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return [x.tobytes() if hasattr(x, "tobytes") else x for x in state["state"].values()], state.get("has_uint32")
