"""Runs a reference in fp64, on the random numbers of its native run."""

import copy
from typing import Any

import torch

from ..rng.draws import is_random
from ..task import Model
from ..tensors.dispatch import OperatorMode, name_of
from ..tensors.tree import map_tensors, tensors

_WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation"}
_CUDNN_TF32 = {"convolution", "_convolution", "convolution_backward", "cudnn_convolution", "_cudnn_rnn"}
_DISCONTINUOUS = set(
    "gt ge lt le sign sgn round floor ceil trunc frac floor_divide remainder fmod argmax argmin max min sort argsort "  # noqa: SIM905
    "topk kthvalue median cummax cummin searchsorted bucketize histc multinomial bernoulli threshold hardshrink "
    "max_pool2d_with_indices max_pool3d_with_indices threshold_backward leaky_relu_backward hardtanh_backward".split()
)

RandomCall = tuple[str, torch.dtype | None]
"""A random operator of the native run, and the floating-point type that it worked in."""


class NativeRun(OperatorMode):
    """Notes what the fp64 run and the bounds need to know of the native one."""

    def __init__(self) -> None:
        super().__init__()
        self.random_calls: list[RandomCall] = []
        self.longest_reduction = 1
        self.uses_matmul = False
        self.uses_cudnn = False

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = name_of(op)
        if is_random(op):
            floats = [t.dtype for t in tensors((args, result)).values() if t.dtype in _WIDER]
            self.random_calls.append((name, floats[0] if floats else None))
        elif not op.is_view and torch.Tag.pointwise not in op.tags:
            self.longest_reduction = max(self.longest_reduction, _reduction_length(name, args, result))
        self.uses_matmul |= name in _MATMULS
        self.uses_cudnn |= name in _CUDNN_TF32
        return result


def _reduction_length(name: str, args: tuple[Any, ...], result: Any) -> int:
    """About how many terms go into one output, at the most."""
    given = [t for t in tensors(args).values() if t.is_floating_point() and t.ndim]
    sizes = [t.numel() for t in tensors(result).values() if t.numel()]
    if not given or not sizes or "like" in name or name.startswith(("new_", "_to_copy", "copy", "clone")):
        return 1
    return max(given[0].numel() // min(sizes), *(max(t.shape) for t in given))


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def widened_copy(model: Model) -> Model:
    if not isinstance(model, torch.nn.Module):
        return model
    wide = copy.deepcopy(model)._apply(widen)
    for module in wide.modules():
        for name, value in vars(module).items():
            if not name.startswith("_flat") and isinstance(value, torch.Tensor):
                vars(module)[name] = widen(value)
    return wide


class PreciseRun(OperatorMode):
    """Widens every tensor that the reference makes or casts. fp64 would draw other numbers, so draws stay native."""

    def __init__(self, random_calls: list[RandomCall], nudge: "Nudge | None" = None) -> None:
        super().__init__()
        self._random_calls = random_calls[::-1]
        self._nudge = nudge

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if self._nudge and _is_discontinuous(name, args, kwargs):
            args = (self._nudge(args[0]), *args[1:])
        if is_random(op) and (dtype := self._native_dtype(name)):
            return self._draw_natively(op, args, kwargs, dtype)
        if op.is_view:
            return op(*args, **kwargs)
        if not op._schema.is_mutable:
            args = map_tensors(widen, args)
        args = tuple(_WIDER.get(arg, arg) if isinstance(arg, torch.dtype) else arg for arg in args)
        if kwargs.get("dtype") in _WIDER:
            kwargs = kwargs | {"dtype": _WIDER[kwargs["dtype"]]}
        result = op(*args, **kwargs)
        return result if op._schema.is_mutable else map_tensors(widen, result)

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


def _is_discontinuous(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not args or not isinstance(args[0], torch.Tensor) or args[0].dtype != torch.float64:
        return False
    return name in _DISCONTINUOUS or (name == "_to_copy" and not kwargs.get("dtype", torch.float64).is_floating_point)


class Nudge:
    """Moves the operand of a comparison, rounding or selection by no more than the bound, to see what flips."""

    def __init__(self, size: float, trial: int, device: torch.device) -> None:
        # Trials come in pairs of opposite sign, so a near tie is crossed within few of them.
        self._size = size if trial % 2 else -size
        self._generator = torch.Generator(device).manual_seed(trial // 2)
        self.used = False

    def __call__(self, operand: torch.Tensor) -> torch.Tensor:
        if operand.numel() == 0 or operand.device.type != self._generator.device.type:
            return operand
        # What fp32 holds exactly, such as an input, has had no rounding that could flip anything.
        rounded = operand.isfinite() & (operand.float() != operand)
        self.used |= bool(rounded.any())
        size = operand.abs()
        typical = size.where(rounded, torch.nan).nanmedian().nan_to_num()
        signs = torch.rand(operand.shape, generator=self._generator, device=operand.device) < 0.5
        return torch.where(rounded, operand + self._size * (size + typical) * (2 * signs - 1), operand)
