"""Runs a reference in fp64, on the random numbers of its native run, and with the choices made there."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...runtime.tensors.tree import map_tensors, tensors
from ..rng.draws import is_random
from ..task import Model
from ..tensors.contents import model_state
from ..tensors.dispatch import OperatorMode, name_of, named_arguments
from .native import MATMULS, UNINITIALISED, NativeResult, RandomCall, initialise
from .steps import SAMPLE_SIZES, Choice, ChoiceCursor, StepCall, sample_of, step_of
from .wide_forms import FP64_FORMS, NarrowResult, in_widest_type

WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
_SOME_SCALE = 0.7213
"""Far from a power of two, so that values which fitted a type no longer do. Under one, so that none overflows."""

Operation = Callable[[tuple[Any, ...]], Any]


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(WIDER.get(tensor.dtype, tensor.dtype))


def widened_copy(model: Model) -> Model:
    if not isinstance(model, torch.nn.Module):
        return model
    widened = {}
    for tensor in tensors(model_state(model)).values():
        if tensor.dtype in WIDER and id(tensor) not in widened:
            wide = widen(tensor.detach())
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            widened[id(tensor)] = torch.nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide
    # `_apply` has nothing left to change, but lets a recurrent layer lay its weights out again.
    return copy.deepcopy(model, widened)._apply(widen)


class WidenedRun(OperatorMode):
    """Widens every tensor that a model uses or makes. A wider type would draw other numbers, so draws stay native."""

    def __init__(self, random_calls: list[RandomCall], wider: Mapping[torch.dtype, torch.dtype] = WIDER) -> None:
        super().__init__()
        self._random_calls, self._wider, self._wide = random_calls[::-1], wider, wider[torch.bfloat16]

    def widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._wider[tensor.dtype]) if tensor.dtype in self._wider else tensor

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if is_random(op) and (dtype := self._native_dtype(name)):
            return self._draw_natively(op, args, kwargs, dtype)
        if op.is_view:
            return op(*args, **kwargs)
        if not op._schema.is_mutable:
            args = map_tensors(self.widen, args)
        args = tuple(map(self._wider_type, self.operands(name, args)))
        kwargs = {key: self._wider_type(x) for key, x in kwargs.items()}
        result = self.compute(op, args, kwargs)
        if name in UNINITIALISED:
            initialise(result, marked=False)
        return result if op._schema.is_mutable else map_tensors(self.widen, result)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """On arguments that are wide already."""
        if self._wide == torch.float64 and (form := FP64_FORMS.get(name_of(op))):
            return form(named_arguments(op, args, kwargs))
        return op(*args, **kwargs)

    def operands(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A subclass may round them."""
        return args

    def _wider_type(self, value: Any) -> Any:
        return self._wider.get(value, value) if isinstance(value, torch.dtype) else value

    def _native_dtype(self, name: str) -> torch.dtype | None:
        # A fused attention or recurrent operator has no fp64 twin, so its entry is passed over.
        while self._random_calls:
            recorded, dtype = self._random_calls.pop()
            if recorded == name:
                return None if "attention" in name or "rnn" in name else dtype
        return None

    def _draw_natively(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.dtype == self._wide else tensor

        native = map_tensors(narrow, kwargs) | ({"dtype": dtype} if kwargs.get("dtype") == self._wide else {})
        result = op(*map_tensors(narrow, args), **native)
        if "out" in kwargs or name_of(op).endswith("_"):
            return kwargs.get("out", args[0]).copy_(result)
        return map_tensors(self.widen, result)


class PreciseRun(WidenedRun):
    """The run in fp64. Each step goes the native run's way, so that the two runs differ by rounding alone."""

    _earlier_runs = 1
    """How many have left samples of each step's operands."""

    def __init__(self, native: NativeResult) -> None:
        super().__init__(native.run.random_calls)
        self._native, self._choices = native, ChoiceCursor(native.run.choices)
        self.narrow_operators: dict[str, torch.dtype] = {}
        """Those that have no fp64 form, and the type that each ran in."""

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (step := step_of(op, args, kwargs)) is None or (choice := self._choices.next(step)) is None:
            return super().run(op, args, kwargs)

        def operation(operands: tuple[Any, ...]) -> Any:
            if step.name == "view":
                return op(operands[0].to(choice.operands[0][0].dtype), operands[1])
            return WidenedRun.run(self, op, operands, kwargs)

        return self.take_step(step, choice, args, operation)

    def take_step(self, step: StepCall, choice: Choice, args: tuple[Any, ...], operation: Operation) -> Any:
        for place, samples in zip(step.places, choice.operands, strict=True):
            if len(samples) == self._earlier_runs:
                samples.append(_sampled_alike(args[place], samples[0]))
        result = operation(args)
        decision, native = step.decision_in(result), choice.decision
        # The bits of a tensor that was never widened are its own memory, and have had no rounding.
        is_alias = step.name == "view" and args[0].dtype != torch.float64
        if decision is not None and native is not None and decision.shape == native.shape and not is_alias:
            decision.copy_(native)
        return result

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super().compute(op, args, kwargs)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except Exception:
            if (narrow := in_widest_type(op, args, kwargs, self._native.run.argument_types.get(op, ()))) is None:
                raise
        self.narrow_operators[name_of(op)] = narrow.dtype
        return self.narrow_result(op, narrow)

    def narrow_result(self, op: Any, narrow: NarrowResult) -> Any:
        return narrow.result


class RoundedRun(PreciseRun):
    """The fp64 run with the roundings that a right kernel may make, and that the native run would not show.

    A half-precision problem's matmuls get operands of its own type, as for tensor cores. And the result of an operator
    with no fp64 form is rounded anew, since the truth shares the native run's rounding there.
    """

    _earlier_runs = 2

    def operands(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if (half := self._native.half) is None or not (places := MATMULS.get(name.removesuffix("_"))):
            return args
        scales = dict.fromkeys(places, 1.0) | ({places[0]: _SOME_SCALE} if self._native.run.scales_matmuls else {})
        return tuple(_rounded(x, half, scales[at]) if at in scales else x for at, x in enumerate(args))

    def narrow_result(self, op: Any, narrow: NarrowResult) -> Any:
        if op._schema.is_mutable or narrow.dtype.is_complex:
            return narrow.result
        return map_tensors(lambda x: _rounded(widen(x), narrow.dtype, _SOME_SCALE), narrow.result)


def _rounded(tensor: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    return (tensor * scale).to(dtype).double().div_(scale) if tensor.dtype == torch.float64 else tensor


def _sampled_alike(operand: torch.Tensor, native: torch.Tensor) -> torch.Tensor:
    """The native sample itself, which shows no rounding, if this run's operand has another size."""
    samples = (sample_of(operand, size) for size in SAMPLE_SIZES)
    return next((sample for sample in samples if sample.shape == native.shape), native).double()
