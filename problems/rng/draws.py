"""Records the random draws of a call, and feeds a call other noise in their place."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.tensors.kinds import dtype_name
from ...runtime.tensors.tree import tensors
from ..findings import Draw
from ..tensors.dispatch import OperatorMode, is_capturing, name_of, named_arguments
from ..tensors.seeds import generator_state

_DISTRIBUTIONS = {
    operator: distribution
    for distribution, operators in {
        "normal": "randn randn_like normal normal_",
        "uniform": "rand rand_like uniform uniform_",
        "bernoulli": "bernoulli bernoulli_",
        "dropout": "native_dropout _fused_dropout",
        "exponential": "exponential exponential_",
        "integer": "randint randint_like random_",
        "categorical": "multinomial",
        "permutation": "randperm",
    }.items()
    for operator in operators.split()
}
_PARAMETERS = {"bernoulli": ("p",), "dropout": ("p",), "integer": ("low", "from", "high", "to")}
_MOST_RUNS = 4096


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


class DrawRecorder(OperatorMode):
    def __init__(self, device: torch.device, folder: str) -> None:
        """Draws are tied to lines of the files in `folder`."""
        super().__init__()
        self.draws: list[Draw] = []
        self._device = device
        self._folder = folder

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_random(op):
            return op(*args, **kwargs)
        # Attention and recurrent operators are tagged random, but draw only when dropout is on.
        known = name_of(op) in _DISTRIBUTIONS
        before = None if known or is_capturing() else generator_state(self._device)
        result = op(*args, **kwargs)
        if known or (before is not None and generator_state(self._device) != before):
            self._add(name_of(op), named_arguments(op, args, kwargs), next(iter(tensors(result).values())))
        return result

    def _add(self, operator: str, arguments: dict[str, Any], drawn: torch.Tensor) -> None:
        distribution = _DISTRIBUTIONS.get(operator, operator.strip("_"))
        generator = arguments.get("generator")
        defaults = [torch.default_generator, *torch.cuda.default_generators]
        shared = generator is None or generator._cdata in [default._cdata for default in defaults]  # pyright: ignore
        numbers = [arguments.get(name) for name in _PARAMETERS.get(distribution, ())]
        draw = Draw(
            operator=operator,
            distribution=distribution,
            shape=list(drawn.shape),
            dtype=dtype_name(drawn.dtype),
            device=drawn.device.type,
            generator="default" if shared else "own",
            parameters=[number for number in numbers if isinstance(number, int | float)],
            line=self._source_line(),
        )
        if self.draws and self.draws[-1].model_copy(update={"count": 1}) == draw:
            self.draws[-1] = draw.model_copy(update={"count": self.draws[-1].count + 1})
        elif len(self.draws) < _MOST_RUNS:
            self.draws.append(draw)

    def _source_line(self) -> int | None:
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(self._folder):
            frame = frame.f_back
        return frame.f_lineno if frame else None


class NoiseReplay(OperatorMode):
    """Each draw gets the next tensor of `noise`: standard normal, uniform on [0, 1), a mask, and so on."""

    def __init__(self, noise: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._noise = iter(noise)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        distribution = _DISTRIBUTIONS.get(name_of(op))
        if distribution is None:
            return result
        given = named_arguments(op, args, kwargs)
        drawn = result[0] if distribution == "dropout" else result
        noise = next(self._noise).to(drawn.device).reshape(drawn.shape)
        if distribution == "normal":
            noise = given.get("mean", 0.0) + given.get("std", 1.0) * noise
        elif distribution == "uniform":
            noise = given.get("from", 0.0) + (given.get("to", 1.0) - given.get("from", 0.0)) * noise
        elif distribution == "exponential":
            noise = noise / given.get("lambd", 1.0)
        elif distribution == "dropout":
            result[1].copy_(noise)
            noise = args[0] * noise * (1 / (1 - given["p"]))
        drawn.copy_(noise)
        return result
