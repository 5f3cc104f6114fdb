"""Finds the backward passes of a run, and makes each into a call that returns its gradients."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

BACKWARD = "backward"


@dataclass(frozen=True)
class BackwardPass:
    """One call of `torch.autograd.backward` or `grad`."""

    model: torch.nn.Module
    function: Callable[..., Any]
    accumulates: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns each trainable weight's gradient so far, by its name, or else what `grad` returns."""
        found = self.function(*args, **kwargs)
        if not self.accumulates:
            return found
        gradients = {name: weight.grad for name, weight in trainable_weights(self.model).items()}
        # Uncoalesced, two runs with the same sparse gradient might add its parts to a weight in another order.
        return {name: x.coalesce() if x is not None and x.is_sparse else x for name, x in gradients.items()}

    def creates_graph(self, args: Any, kwargs: Any) -> bool:
        """Whether the call's gradients can be differentiated in turn."""
        return bool(inspect.signature(self.function).bind(*args, **kwargs).arguments.get("create_graph"))

    def finish(self, gradients: Any) -> Any:
        """Goes on with these in place of its own. Returns what the caller expects."""
        if not self.accumulates:
            return gradients
        for name, weight in trainable_weights(self.model).items():
            weight.grad = gradients[name]
        return None


def trainable_weights(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@contextmanager
def around_backward(model: torch.nn.Module, call: Callable[[BackwardPass, Any, Any], Any]) -> Iterator[None]:
    """`call` gets the pass and its arguments. torch has no hook around a pass, so its functions are replaced."""

    def replaced(name: str) -> Any:
        own = BackwardPass(model, getattr(torch.autograd, name), accumulates=name == "backward")
        return patch.object(
            torch.autograd, name, functools.wraps(own.function)(lambda *args, **kwargs: call(own, args, kwargs))
        )

    with replaced("backward"), replaced("grad"):
        yield


class Followed(torch.autograd.Function):
    """Has another run's values, and passes the gradient on to this run's own tensor."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return other.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return upstream[0], None
