"""Which compiler needs which header."""

import re
from collections.abc import Sequence

from .effort import Unsplittable
from .tokens import Token, included_path

_DEVICE_ONLY = re.compile(
    r"(mma|cooperative_groups|cuda_pipeline\w*|cuda_awbarrier\w*|curand_(kernel|normal|uniform|philox\w*)"
    r"|device_\w+|sm_\d\d_\w+|math_functions)\.h"
    r"|(cooperative_groups|cub|thrust|cute|cutlass|cuda|crt|nv)/.*|(ATen|c10|THC)/.*\.cuh|c10/cuda/CUDAMathCompat\.h"
)
_TORCH = re.compile(r"(torch|ATen|c10|THC?|pybind11)/.*|Python\.h")
_TORCH_ARITHMETIC = re.compile(
    r"ATen/(AccumulateType|OpMathType|NumericUtils|ceil_div)\.h|c10/(macros/Macros|util/(Half|BFloat16|Float8|complex).*)\.h"
)
_HOST_ONLY = re.compile(
    r"(cublas|cudnn|cusolver|cusparse|cufft|nvrtc|nvToolsExt|nvtx3/|cuda_profiler).*|(cuda|curand|cudaTypedefs|omp)\.h"
    r"|vector|string|[ifs]stream|iostream|iomanip|(unordered_)?(map|set)|memory|mutex|thread|chrono|random|optional"
    r"|stdexcept|functional|numeric|algorithm|tuple|array|atomic|list|deque|queue"
)
_IN_STOCK = re.compile(
    r"torch/(extension|types|torch)\.h|ATen/ATen\.h|cuda\.h|device_launch_parameters\.h|pybind11/(pybind11|stl)\.h"
    r"|vector|string|iostream|algorithm|tuple|stdexcept"
)
_TORCH_NAMESPACES = {"at", "c10", "torch"}

_BY_NAME = {
    r"(__)?half2?(_raw)?|__nv_half2?|nv_half2?|__h(?!add$)\w+|h2?(exp|log|sqrt|rsqrt|rcp|sin|cos|tanh|rint|ceil|floor)\w*"
    r"|__\w*half\w*|make_half2|__hadd|__(low|high)s?2\w+|Half|CUDART_\w+_FP16": "cuda_fp16.h",
    r"(__)?nv_bfloat162?(_raw)?|__\w*bfloat16\w*|make_bfloat162|BFloat16|CUDART_\w+_BF16": "cuda_bf16.h",
    r"CU[a-z]\w+|CU_\w+|cu[A-Z]\w+|cuuint\d+_t|CUDA_(VERSION|SUCCESS|ERROR_\w+)": "cuda.h",
}
_STANDARD = {
    "limits": ["numeric_limits"],
    "algorithm": ["clamp", "sort", "minmax", "min_element", "max_element"],
    "array": ["array"],
    "tuple": ["tuple", "tie", "make_tuple"],
    "utility": ["pair", "swap", "move", "forward", "integer_sequence", "index_sequence", "make_index_sequence"],
}
_TORCH_BY_NAME = {
    "c10/util/Half.h": ["Half"],
    "c10/util/BFloat16.h": ["BFloat16"],
    "c10/util/complex.h": ["complex"],
    "c10/util/Float8_e4m3fn.h": ["Float8_e4m3fn"],
    "c10/util/Float8_e5m2.h": ["Float8_e5m2"],
    "ATen/core/TensorAccessor.h": ["PackedTensorAccessor32", "PackedTensorAccessor64", "GenericPackedTensorAccessor"],
}


def check_switches(tokens: Sequence[Token]) -> None:
    """Refuses to split a source whose macros configure the headers.

    The device unit reads CUDA's headers first and torch's not at all, so such a macro would have no effect.
    """
    before_torch = True
    for token in tokens:
        before_torch = before_torch and not _TORCH.fullmatch(included_path(token) or "")
        if token.text in ("#define", "#undef") and token.parts:
            macro = token.parts[0].text
            if macro == "NDEBUG" or (before_torch and re.match("_|CUDA_", macro)):
                raise Unsplittable(f"it sets {macro}, which changes what headers declare")


def host_needs(path: str) -> bool:
    return not _DEVICE_ONLY.fullmatch(path)


def device_needs(path: str, words: set[str]) -> bool:
    """`words` are those of the device code."""
    if _TORCH_ARITHMETIC.fullmatch(path):
        return uses_torch(words)
    if path in ("cuda.h", "cudaTypedefs.h"):
        return "cuda.h" in cuda_headers(words)
    return not host_needs(path) or not (_TORCH.fullmatch(path) or _HOST_ONLY.fullmatch(path))


def uses_torch(words: set[str]) -> bool:
    return bool(words & _TORCH_NAMESPACES) or any(word.startswith(("C10_", "CUDA_KERNEL_")) for word in words)


def cuda_headers(words: set[str]) -> list[str]:
    """Of the headers that torch's bring to every .cu file, those that these words need."""
    return [header for pattern, header in _BY_NAME.items() if any(re.fullmatch(pattern, word) for word in words)]


def device_prelude(words: set[str]) -> str:
    """What device code would have had from `torch/types.h`. If it is too little, nvcc says so, and we step down."""
    headers = ["cstdint", "cfloat", "climits", "cassert", "cstdio", "type_traits", *cuda_headers(words)]
    if "std" in words:
        headers += [header for header, names in _STANDARD.items() if words.intersection(names)]
    if not uses_torch(words):
        return includes(headers)
    headers.append("c10/macros/Macros.h")
    headers += [header for header, names in _TORCH_BY_NAME.items() if words.intersection(names)]
    return includes(headers) + "namespace torch { using namespace at; }\n"


def includes(headers: list[str]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)


def adds_to_stock(path: str) -> bool:
    """False for the common headers that `torch/extension.h` includes anyway."""
    return not _IN_STOCK.fullmatch(path)
