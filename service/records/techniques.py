"""Technique tags, found by patterns on single lines. They describe a source, and play no part in its verdict."""

import re
from collections.abc import Iterator

from .attempts import Technique

_NUMBER = r"(?:: ?[a-z][\w.]*)?['\"]?[=: \t]{1,40}(\d{1,6})\b"
_LONGEST_LINE = 400
_PATTERNS = {
    "tma": r"cp\.async\.bulk|CUtensorMap|cuTensorMapEncode|SM\d+_TMA_|make_tensor_descriptor|TensorDescriptor\b",
    "wgmma": r"\bwgmma\.|\bGMMA::|warpgroup_(?:mma|arrive)",
    "tcgen05": r"tcgen05[._]|\bUMMA::",
    "mma": r"\bmma\.sync|\bmma_sync\b|\btl\.dot(?:_scaled)?\(",
    "warp-specialization": r"setmaxnreg|(?i:warp_?speciali[sz]e|(?:producer|consumer)_?warp)",
    "split-k": r"(?i:split_?k(?![a-z]))",
    "persistent-kernel": r"(?i:persistent_?(?:kernel|tile|gemm|matmul))|cudaLaunchCooperativeKernel|\bNUM_SMS\b",
    "async-copy": r"cp\.async\.c[ag]|memcpy_async",
    "stages": r"\b(?i:num_?stages|k?stages)" + _NUMBER,
    "num-warps": r"\b(?i:num_?warps)" + _NUMBER,
    **{f"tile-{axis}": rf"\b(?:(?i:(?:block|tile)(?:_size)?_?{axis})|B{axis.upper()})" + _NUMBER for axis in "mnk"},
    "vector-width": r"\b((?:float|double|u?int)[24]|(?:__)?half2|(?:__)?nv_bfloat162|__m(?:128|256|512)[di]?)\b",
    "shared-memory": r"\b__shared__\b",
    "large-smem": r"cudaFuncAttributeMaxDynamicSharedMemorySize",
    "mbarrier": r"\bmbarrier[._]|cuda::barrier",
    "cluster": r"__cluster_dims__|this_cluster\(|cudaLaunchAttributeClusterDimension|barrier\.cluster",
    "fused-epilogue": r"(?i:epilogue)",
    "fp8": r"__nv_fp8|[fF]loat8_?e[45]|\be4m3\b|\be5m2\b",
    "fp4": r"__nv_fp4|[fF]loat4_e2m1|\be2m1",
    "autotune": r"\btriton\.autotune\b|max-autotune|^KNOBS ?[=:]",
    "inline-ptx": r"\basm ?(?:volatile ?|__volatile__ ?)?\(|inline_asm_elementwise",
    "online-softmax": r"(?i:online_?softmax|exp2?f?\(\w{1,20} ?- ?(?:new_?m\w{0,9}|\w{0,9}(?:m|max)_?new|m_ij)\))",
    "triton": r"@triton\.jit\b",
    "warp-shuffle": r"\b__shfl\w*_sync\b",
    "atomics": r"\batomic(?:Add|Max|Min|CAS|Exch)\b|\btl\.atomic_",
    "unroll": r"# ?pragma +(?:GCC )?unroll",
    "fast-math": r"-use_fast_math|-ffast-math|\b__(?:exp|log|sin|cos|pow|fdivide)f\b",
    "cuda-graph": r"\bCUDAGraph\b|cudaGraphLaunch|make_graphed_callables",
    "torch-compile": r"\btorch\.compile\b",
    "fused-rng": r"kernelloop/rng\.cuh|\bkernelloop_rng\b|\bcurand_init\b|\btl\.randn?\(",
    "multithreading": r"# ?pragma +omp +parallel|\bparallel_for\b",
}
TAGS = tuple(_PATTERNS)

_COMPILED = {tag: re.compile(pattern, re.MULTILINE) for tag, pattern in _PATTERNS.items()}
_LINE_COMMENT = re.compile(r"(?:^|\s)(?:#(?!\s*(?:pragma|include|define)\b))|(?:^|[;{}])\s*//")
"""`//` counts only where it cannot be Python's division."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def find_techniques(source: str) -> list[Technique]:
    """For each technique, the first line of code that shows it."""
    lines = source.split("\n")
    code = "\n".join(_without_comments(lines))
    found = []
    for tag, pattern in _COMPILED.items():
        if match := pattern.search(code):
            index = code.count("\n", 0, match.start())
            text = _CONTROL.sub(" ", lines[index].strip()[:200])
            found.append(Technique(tag=tag, value=match[1] if pattern.groups else None, line=index + 1, text=text))
    return sorted(found, key=lambda technique: (technique.line, technique.tag))


def _without_comments(lines: list[str]) -> Iterator[str]:
    """Of Python, C++ and docstrings alike, since a candidate holds one language inside the other."""
    closer, before = None, ""
    for line in (line[:_LONGEST_LINE] for line in lines):
        opens_body = before == "" or before.endswith(":")
        before = line.strip() or before
        if closer is None and opens_body and line.lstrip()[:3] in ('"""', "'''"):
            closer, line = line.lstrip()[:3], line.lstrip()[3:]
        code = ""
        while line:
            if closer is None:
                if (comment := _LINE_COMMENT.search(line)) and "/*" not in line[: comment.start()]:
                    line = line[: comment.start()]
                head, opened, line = line.partition("/*")
                code, closer = code + head + " ", "*/" if opened else None
            else:
                _, closed, line = line.partition(closer)
                closer = None if closed else closer
        yield code
