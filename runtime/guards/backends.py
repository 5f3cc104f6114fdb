"""torch's process-wide switches that choose a kernel or its precision."""

from typing import Any

import torch

_C: Any = torch._C
# The older `allow_tf32` properties raise once a program has used the newer `fp32_precision`.
_fp32_precision = _C._get_fp32_precision_getter
_SWITCHES = (
    torch.get_default_dtype,
    _C._get_deterministic_algorithms,
    _C._get_cudnn_enabled,
    _C._get_cudnn_deterministic,
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_flash_sdp_enabled,
    _C._get_mem_efficient_sdp_enabled,
    _C._get_cudnn_sdp_enabled,
    _C._get_math_sdp_enabled,
)


def backend_settings() -> tuple[Any, ...]:
    """A CUDA graph keeps the kernels that these chose when it was captured."""
    return (*[_fp32_precision("cuda", name) for name in ("matmul", "conv", "rnn")], *[read() for read in _SWITCHES])


def cudnn_uses_tf32() -> bool:
    return _fp32_precision("cuda", "conv") == _fp32_precision("cuda", "rnn") == "tf32"
