"""Steps: operators whose result jumps at an edge, such as a cast, a comparison or a sort. Rounding may decide them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ...runtime.tensors.kinds import is_wide_float
from ..tensors.dispatch import name_of, named_arguments

_ON_FIRST = "round floor ceil trunc sign sgn signbit histc bucketize multinomial bernoulli"
_ON_BOTH = "gt ge lt le floor_divide searchsorted heaviside"
_EQUALITIES = "eq ne"
_KEEP_VALUES = (
    "frac remainder fmod frexp threshold hardshrink cummax cummin max_pool2d_with_indices max_pool3d_with_indices"
)
_GRADIENTS = "threshold_backward leaky_relu_backward hardtanh_backward"
_OPERANDS = {
    name: places
    for names, places in {
        _ON_FIRST: (0,),
        _ON_BOTH: (0, 1),
        _EQUALITIES: (),
        _KEEP_VALUES: (0,),
        _GRADIENTS: (1,),
    }.items()
    for name in names.split()
}
_NOT_FOLLOWED = {*_KEEP_VALUES.split(), *_GRADIENTS.split()}
_RANKINGS = {"topk", "sort", "kthvalue", "median", "argmax", "argmin", "max", "min"}
SAMPLE_SIZES = (2**16, 2**8)
"""Of an operand. A reference with a long loop gets the second from `_MANY_STEPS` on."""
_MANY_STEPS = 256
_MOST_BYTES_KEPT = {"cpu": 2**29, "cuda": 2**31}


@dataclass(frozen=True)
class StepCall:
    """One call of such an operator."""

    name: str
    places: tuple[int, ...]
    """Of the floating-point arguments that it decides on."""
    ranking: dict[str, Any] | None = None
    """The arguments of an operator that orders values, by name."""

    def decision_in(self, result: Any) -> torch.Tensor | None:
        """The part of a result that holds nothing but what was decided."""
        if self.name in _NOT_FOLLOWED:
            return None
        return result[1] if isinstance(result, tuple) else result


@dataclass
class Choice:
    """What the native run made of one step, and samples of its operands there and in later runs."""

    decision: torch.Tensor | None
    operands: list[list[torch.Tensor]]
    """For each operand: of the native run, of the fp64 run, and of the run with rounded matmuls."""


@dataclass
class Choices:
    """By operator, in order. The fp64 run may use other operators between them."""

    by_name: dict[str, list[Choice]] = field(default_factory=dict)
    ranked_dims: set[int] = field(default_factory=set)
    """Counted from the end."""
    _count: int = 0
    _bytes: int = 0

    def __bool__(self) -> bool:
        return bool(self.by_name)

    def before(self, step: StepCall, args: tuple[Any, ...]) -> Choice:
        """Records a step and samples its operands. Call it before the step, which may overwrite them."""
        self._count += 1
        if step.ranking is not None:
            dim, rank = step.ranking["dim"], args[0].ndim
            self.ranked_dims.add(-1 if dim is None else dim % rank - rank)
        size = SAMPLE_SIZES[self._count >= _MANY_STEPS]
        choice = Choice(None, [[sample_of(args[place], size)] for place in step.places])
        self.by_name.setdefault(step.name, []).append(choice)
        return choice

    def after(self, step: StepCall, choice: Choice, result: Any) -> None:
        decision = step.decision_in(result)
        if decision is not None and self._bytes + decision.nbytes < _MOST_BYTES_KEPT.get(decision.device.type, 0):
            self._bytes += decision.nbytes
            choice.decision = decision.detach().clone()


class ChoiceCursor:
    """Finds the native run's choice for each step of a later run."""

    def __init__(self, choices: Choices) -> None:
        self._choices, self._passed = choices, Counter[str]()

    def next(self, step: StepCall) -> Choice | None:
        made, number = self._choices.by_name.get(step.name, []), self._passed[step.name]
        self._passed[step.name] += 1
        return made[number] if number < len(made) and len(made[number].operands) == len(step.places) else None


def step_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepCall | None:
    name = name_of(op).removesuffix("_")
    if name in _RANKINGS:
        return _ranking(name, op, args, kwargs)
    if name == "_to_copy":
        places = (0,) if _is_coarse(kwargs.get("dtype")) else None
    elif name == "copy":
        places = (1,) if _is_coarse(args[0].dtype) else None
    elif name == "view":  # Of the bits.
        places = (0,) if op is torch.ops.aten.view.dtype and args[1] != args[0].dtype else None
    elif name == "div":
        places = (0, 1) if kwargs.get("rounding_mode") else None
    else:
        places = None if name_of(op) == "bernoulli_" else _OPERANDS.get(name)
    if places is None or not any(_is_real(args[place]) for place in places or (0,)):
        return None
    return StepCall(name, tuple(place for place in places if _is_real(args[place])))


def sample_of(operand: torch.Tensor, size: int) -> torch.Tensor:
    # An odd stride does not fall in step with the usual dimensions.
    return operand.detach().reshape(-1)[:: (operand.numel() // size) | 1].clone()


def leaves_ties_open(step: StepCall) -> bool:
    """Whether torch leaves the order of equal values open.

    It promises the first for `argmax` and its kin, and their order for a stable sort.
    """
    return step.name in ("topk", "sort", "kthvalue", "median") and not (step.ranking or {}).get("stable")


def _ranking(name: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepCall | None:
    given = named_arguments(op, args, kwargs)
    if "dim" not in given or not args[0].ndim or not args[0].numel():
        return None
    step = StepCall(name, (0,) if _is_real(args[0]) else (), given)
    return step if step.places or leaves_ties_open(step) else None


def _is_real(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and is_wide_float(value.dtype)
    return is_float and value.layout == torch.strided


def _is_coarse(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype != torch.bool and not is_wide_float(dtype)
