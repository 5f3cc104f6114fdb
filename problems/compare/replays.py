"""Runs a reference's latest call again under other conditions. A stateful one repeats its earlier calls too."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ..task import Inputs, Model
from ..tensors.contents import byte_count, model_state
from .perturbations import Leeway

_MOST_BYTES = 2**30
_MOST_MODELS = 128


@dataclass(frozen=True)
class PastCall:
    inputs: Inputs
    seed: int
    leeway: Leeway


class Replays:
    def __init__(self, origin: Model | None) -> None:
        """`origin` is a stateful model as it was before the first call. It is never called."""
        self._origin = origin
        self._calls: list[PastCall] = []
        self._bytes = 0
        self._models: dict[Hashable, tuple[Model, int]] = {}

    @property
    def latest(self) -> PastCall:
        return self._calls[-1]

    def before_call(self, model: Model) -> None:
        """Forgets earlier calls that need no replay.

        A stateful model with a long history starts anew from its present state.
        """
        if self._origin is None:
            self._calls.clear()
        elif self._bytes > _MOST_BYTES:
            self.restart(model)

    def restart(self, model: Model) -> None:
        self._origin = None if self._origin is None else copy.deepcopy(model)
        self._calls, self._bytes, self._models = [], 0, {}

    def add(self, call: PastCall) -> None:
        self._calls = [call] if self._origin is None else [*self._calls, call]
        self._bytes += byte_count(call.inputs) + byte_count(call.leeway.native.tensors)

    def run(
        self,
        conditions: Hashable,
        stateless: Model,
        copy_of: Callable[[Model], Model],
        step: Callable[[Model, PastCall], dict[str, torch.Tensor]],
    ) -> dict[str, torch.Tensor]:
        if self._origin is None:
            return step(stateless, self.latest)
        model, done = self._models.pop(conditions, (None, len(self._calls)))
        if model is None or done == len(self._calls):
            model, done = copy_of(self._origin), 0
        for call in self._calls[done:-1]:
            step(model, call)
        results = step(model, self.latest)
        if len(self._models) < min(_MOST_MODELS, _MOST_BYTES // (byte_count(model_state(model)) + 1)):
            self._models[conditions] = (model, len(self._calls))
        return results
