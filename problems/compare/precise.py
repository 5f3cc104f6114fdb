"""Runs a reference in fp64, on the random numbers of its native run, and with the choices made there."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from ..rng.draws import is_random
from ..task import Model
from ..tensors.dispatch import OperatorMode, name_of, named_arguments
from ..tensors.tree import map_tensors, model_state, tensors
from .native import PRODUCTS, UNINITIALISED, NativeResult, initialise
from .steps import SAMPLE_SIZES, Choice, ChoiceCursor, StepCall, sample_of, step_of

_WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}

Operation = Callable[[tuple[Any, ...]], Any]


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def widened_copy(model: Model) -> Model:
    if not isinstance(model, torch.nn.Module):
        return model
    widened = {}
    for tensor in tensors(model_state(model)).values():
        if tensor.dtype in _WIDER and id(tensor) not in widened:
            wide = widen(tensor.detach())
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            widened[id(tensor)] = torch.nn.Parameter(wide, tensor.requires_grad) if is_parameter else wide
    # `_apply` has nothing left to change, but lets a recurrent layer lay its weights out again.
    return copy.deepcopy(model, widened)._apply(widen)


class PreciseRun(OperatorMode):
    """Widens every tensor that the reference makes or casts. fp64 would draw other numbers, so draws stay native.

    Each step goes the native run's way, so that the two runs differ by rounding alone.
    """

    def __init__(self, native: NativeResult, operand_type: torch.dtype | None = None) -> None:
        """With `operand_type`, the operands of matrix products are rounded to it, as for tensor cores."""
        super().__init__()
        self._random_calls = native.run.random_calls[::-1]
        self._choices = ChoiceCursor(native.run.choices)
        self._operand_type = operand_type

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (step := step_of(op, args, kwargs)) is None or (choice := self._choices.next(step)) is None:
            return self._widened(op, args, kwargs)

        def operation(operands: tuple[Any, ...]) -> Any:
            if step.name == "view":
                return op(operands[0].to(choice.operands[0][0].dtype), operands[1])
            return self._widened(op, operands, kwargs)

        return self.take_step(step, choice, args, operation)

    def take_step(self, step: StepCall, choice: Choice, args: tuple[Any, ...], operation: Operation) -> Any:
        for place, samples in zip(step.places, choice.operands, strict=True):
            if len(samples) == (2 if self._operand_type else 1):
                samples.append(_sampled_alike(args[place], samples[0]))
        result = operation(args)
        decision, native = step.decision_in(result), choice.decision
        # The bits of a tensor that was never widened are its own memory, and have had no rounding.
        is_alias = step.name == "view" and args[0].dtype != torch.float64
        if decision is not None and native is not None and decision.shape == native.shape and not is_alias:
            decision.copy_(native)
        return result

    def _widened(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if is_random(op) and (dtype := self._native_dtype(name)):
            return self._draw_natively(op, args, kwargs, dtype)
        if op.is_view:
            return op(*args, **kwargs)
        if name == "_scaled_mm":
            return _scaled_product(named_arguments(op, args, kwargs))
        if not op._schema.is_mutable:
            args = map_tensors(widen, args)
        if self._operand_type and (places := PRODUCTS.get(name.removesuffix("_"))):
            args = tuple(self._rounded(arg) if place in places else arg for place, arg in enumerate(args))
        args = tuple(_WIDER.get(arg, arg) if isinstance(arg, torch.dtype) else arg for arg in args)
        if kwargs.get("dtype") in _WIDER:
            kwargs = kwargs | {"dtype": _WIDER[kwargs["dtype"]]}
        result = op(*args, **kwargs)
        if name in UNINITIALISED:
            initialise(result, marked=False)
        return result if op._schema.is_mutable else map_tensors(widen, result)

    def _rounded(self, operand: torch.Tensor) -> torch.Tensor:
        return operand.to(self._operand_type).double() if operand.dtype == torch.float64 else operand

    def _native_dtype(self, name: str) -> torch.dtype | None:
        # A fused attention or recurrent operator has no fp64 twin, so its entry is passed over.
        while self._random_calls:
            recorded, dtype = self._random_calls.pop()
            if recorded == name:
                return None if "attention" in name or "rnn" in name else dtype
        return None

    def _draw_natively(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.dtype == torch.float64 else tensor

        native = map_tensors(narrow, kwargs) | ({"dtype": dtype} if kwargs.get("dtype") == torch.float64 else {})
        result = op(*map_tensors(narrow, args), **native)
        if "out" in kwargs or name_of(op).endswith("_"):
            return kwargs.get("out", args[0]).copy_(result)
        return map_tensors(widen, result)


def _sampled_alike(operand: torch.Tensor, native: torch.Tensor) -> torch.Tensor:
    """The native sample itself, which shows no rounding, if this run's operand has another size."""
    samples = (sample_of(operand, size) for size in SAMPLE_SIZES)
    return next((sample for sample in samples if sample.shape == native.shape), native).double()


def _scaled_product(given: dict[str, Any]) -> torch.Tensor:
    """torch has this for fp8 operands only."""
    if given["out_dtype"] not in _WIDER or given["scale_a"].dtype != torch.float64:
        raise NotImplementedError("_scaled_mm with block scales or an fp8 result has no fp64 form")
    product = (given["self"].double() * given["scale_a"]) @ (given["mat2"].double() * given["scale_b"])
    return product if given["bias"] is None else product + given["bias"]
