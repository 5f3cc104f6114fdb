"""Finds the branches of a formula that a comparison on random values does not see, such as a clamp at 300."""

from collections.abc import Sequence
from typing import Any

import torch

from .trace import TracedOp

_SMOOTH = {"add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "pow", "square", "sqrt", "rsqrt", "exp", "log"}
_SMOOTH |= {"log1p", "expm1", "sin", "cos", "addcmul", "addcdiv", "lerp", "silu", "gelu", "clone"}
_SELECTIONS = {"where", "masked_fill"}
"""These branch on a boolean, so what counts is the operator that made it."""
_BENDS = {"relu", "abs", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "threshold", "gt", "ge", "lt", "le"}
"""Each bends or steps at its other arguments, or at zero if it has none."""
_SATURATING = {"tanh", "sigmoid", "erf", "erfc"}
"""Near zero these are straight lines, so a wide soft cap looks like none."""


def is_rare_branch(op: TracedOp, arguments: Sequence[Any]) -> bool:
    """Whether a pointwise operator may do to some floats what it did to none of these arguments.

    No operator of the library bends anywhere but at zero. So any other limit counts, and so does any unknown function.
    """
    name = op.name.removesuffix("_")
    tensors = [each for each in arguments if isinstance(each, torch.Tensor) and each.is_floating_point()]
    if not tensors or name in _SMOOTH | _SELECTIONS:
        return False
    x = max(tensors, key=lambda each: (each.numel(), bool(each.any())))
    if name in _SATURATING:
        return not (x.abs() > 1).any()
    limits = [torch.as_tensor(each) for each in arguments if each is not x and each is not None]
    return name not in _BENDS or any(each.any() for each in limits) or not ((x < 0).any() and (x > 0).any())
