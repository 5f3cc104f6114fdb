"""Keeps inputs new and secret though the code that draws them sets seeds of its own."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from ...runtime.tensors.tree import tensors
from ..tensors.dispatch import OperatorMode
from ..tensors.seeds import derive_seed, generator_state, seed_all
from .draws import is_random


class SecretSeeds(OperatorMode):
    """Each seed that is set inside is mixed with the caller's. Equal seeds still give equal numbers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # From the generator's state, since several inputs may be drawn under one seed.
        self._secret = derive_seed(0, generator_state(device))
        self._ours = {torch.initial_seed()}
        self.was_needed = False

    def __enter__(self) -> Any:
        mix = self._mixed

        class RandomState(np.random.RandomState):
            def __init__(self, seed: Any = None) -> None:
                super().__init__(mix(seed))

        def with_mixed_seed(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda seed=None, *args, **kwargs: function(mix(seed), *args, **kwargs)

        self._patches, seed_method = ExitStack(), random.Random.seed
        for holder, name in ((np.random, "seed"), (np.random, "default_rng"), (random, "seed")):
            self._patches.enter_context(patch.object(holder, name, with_mixed_seed(getattr(holder, name))))
        self._patches.enter_context(patch.object(np.random, "RandomState", RandomState))
        self._patches.enter_context(patch.object(random.Random, "seed", lambda own, a=None: seed_method(own, mix(a))))
        return super().__enter__()

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        super().__exit__(exc_type, exc_val, exc_tb)
        self._patches.close()
        if self.was_needed:
            seed_all(derive_seed(self._secret, "next"), self._device)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_random(op):
            own = next((arg for arg in (*args, kwargs.get("generator")) if isinstance(arg, torch.Generator)), None)
            device = kwargs.get("device") or next((x.device for x in tensors(args).values()), torch.device("cpu"))
            generator = own or (torch.cuda.default_generators[0] if device.type == "cuda" else torch.default_generator)
            if generator.initial_seed() not in self._ours:
                self._ours.add(generator.manual_seed(self._mixed(generator.initial_seed())).initial_seed())
        return op(*args, **kwargs)

    def _mixed(self, seed: Any) -> Any:
        if not isinstance(seed, int | None):
            return seed
        self.was_needed = True
        return derive_seed(self._secret, seed) % 2**32
