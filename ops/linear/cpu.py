"""Linear layers on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..activations import ACTIVATION_NUMBERS
from ..cpu_extension import extension
from ..norm import cpu as norms
from ..norm.reference import Norm, norm_arguments
from . import reference

_HAS_NATIVE_PRODUCTS = {
    torch.float32: True,
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


def linear(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: reference.Biases,
    norm: Norm | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: torch.Tensor | None = None,
    counter: torch.Tensor | None = None,
) -> torch.Tensor:
    if not reference.suits_gemv(x, weights):
        return reference.linear(
            x, weights, biases, norm, activation, gated, residual, counter, normalise=norms.norm, multiply=_multiply
        )
    if counter is not None:
        counter.add_(1)
    after = ACTIVATION_NUMBERS[activation], gated, None if residual is None else residual.contiguous()
    return extension.linear_kernel(x.contiguous(), weights, biases, *norm_arguments(norm), *after)


def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Where the processor has no products in a narrow type, widening is many times quicker."""
    if _HAS_NATIVE_PRODUCTS[x.dtype]:
        return F.linear(x, weight, bias)
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
