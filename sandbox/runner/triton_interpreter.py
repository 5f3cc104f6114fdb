"""Makes Triton's interpreter compute in bf16 as a GPU does.

numpy has no such type, so the interpreter does arithmetic on the raw bits, and its cast cuts them off without rounding.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle


@functools.cache
def add_bfloat16() -> None:
    builder: Any = InterpreterBuilder
    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        setattr(builder, name, _in_fp32(getattr(builder, name), rounds=True))
    builder.create_dot, builder.cast_impl = _in_fp32(builder.create_dot, rounds=False), _casting(builder.cast_impl)
    builder.get_bf16 = lambda _, value: _rounded(np.array([value]))
    for kind, name in ((ReduceOps, "sum"), (ScanOps, "cumsum"), (ScanOps, "cumprod")):
        setattr(kind, name, _over_fp32(getattr(kind, name)))


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values: np.ndarray) -> TensorHandle:
    return TensorHandle(torch.tensor(values, device="cpu").bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _in_fp32(method: Callable[..., Any], *, rounds: bool) -> Callable[..., Any]:
    def widening(*args: Any) -> Any:
        result = method(*map(_widened, args))
        is_narrow = rounds and any(map(_is_bfloat16, args)) and result.data.dtype == np.float32
        return _rounded(result.data) if is_narrow else result

    return widening


def _casting(method: Callable[..., Any]) -> Callable[..., Any]:
    def cast(builder: Any, source: Any, kind: Any) -> Any:
        source = _widened(source)
        return _rounded(source.data) if kind.scalar == tl.bfloat16 else method(builder, source, kind)

    return cast


def _over_fp32(method: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(operation: Any, values: Any) -> Any:
        if values.dtype != tl.bfloat16:
            return method(operation, values)
        result = method(operation, values.to(tl.float32))
        return [each.to(tl.bfloat16) for each in result] if isinstance(result, list) else result.to(tl.bfloat16)

    return reduce
