"""Which kernels one call runs, and which of them are the candidate's own."""

import json
import re
import sys
import tempfile
from types import FrameType
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

from ...compile import intercept
from ...times import KernelTime

_MOST_KERNELS = 40
_OWN = "own: "
_LIBRARY_KERNEL = re.compile(
    r"\bat::|at_cuda_detail|\bc10::|cublas|cudnn|cusolver|cusparse|cufft|magma|nvjet|xmma|pytorch_flash|fmha_cutlass"
    r"|^void cutlass::Kernel2?<cutlass_|^(void )?(sm\d+|ampere|turing|volta|hopper)_\w*(gemm|cudnn|conv)"
    r"|^(void |std::enable_if.*?)(internal::)?(gemv\w*|gemmk1_kernel|gemmSN_\w+|splitKreduce_kernel)\b.*Params"
    r"|^triton_(poi|red|per|tem|spl|for|unk)_"
)
"""For kernels that no operator is known to have launched: a graph's, or a library's called from an extension."""


class KernelProfile:
    def __init__(self, device: torch.device) -> None:
        self.kernels: list[KernelTime] | None = None
        self._on_gpu = device.type == "cuda"
        self._open_ranges: list[Any] = []

    def __enter__(self) -> None:
        self._profile = profile(use_device="cuda" if self._on_gpu else None, use_kineto=True)
        self._profile.__enter__()
        if not self._on_gpu:
            functions = [item for module in intercept.loaded_modules() for item in vars(module).values()]
            self._own_functions = {id(function) for function in functions if callable(function)}
            sys.setprofile(self._mark_own_code)

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        sys.setprofile(None)
        self._profile.__exit__(kind, error, trace)
        if kind is None:
            with tempfile.NamedTemporaryFile(suffix=".json") as file:
                self._profile.export_chrome_trace(file.name)
                with open(file.name, errors="replace") as written:  # noqa: PTH123 - kineto replaces the file
                    events = [event for event in json.load(written, strict=False)["traceEvents"] if "dur" in event]
            self.kernels = _totals(_gpu_kernels(events) if self._on_gpu else _cpu_operators(events))

    def _mark_own_code(self, frame: FrameType, event: str, function: Any) -> None:
        if event.startswith("c_"):
            name = function.__name__ if id(function) in self._own_functions else None
        else:
            name = "Triton interpreter" if frame.f_code.co_qualname == "GridExecutor.__call__" else None
        if name and event.endswith("call"):
            self._open_ranges.append(record_function(_OWN + name).__enter__())
        elif name and self._open_ranges:
            self._open_ranges.pop().__exit__(None, None, None)


def _gpu_kernels(events: list[dict[str, Any]]) -> list[KernelTime]:
    operators = {
        event["args"]["External id"]: event["name"]
        for event in events
        if event["name"].startswith("aten::") and "External id" in event["args"]
    }
    return [
        KernelTime(
            name=event["name"].removeprefix("void ")[:200],
            launches=1,
            total_us=event["dur"],
            custom=event["cat"] == "kernel"
            and event["args"].get("External id") not in operators
            and not _LIBRARY_KERNEL.search(event["name"]),
            registers=event["args"].get("registers per thread"),
            shared_bytes=event["args"].get("shared memory"),
            operator=operators.get(event["args"].get("External id")),
        )
        for event in events
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    ]


def _cpu_operators(events: list[dict[str, Any]]) -> list[KernelTime]:
    """The outermost operators, and the time in the candidate's functions outside those."""
    events = sorted(events, key=lambda event: (event["ts"], -event["dur"]))
    outermost, busy_until = [], 0.0
    for event in events:
        if event.get("cat") == "cpu_op" and event["ts"] >= busy_until:
            outermost.append(event)
            busy_until = event["ts"] + event["dur"]
    found = [KernelTime(name=op["name"][:200], launches=1, total_us=op["dur"], custom=False) for op in outermost]
    for own in (event for event in events if event["name"].startswith(_OWN)):
        inside = sum(op["dur"] for op in outermost if own["ts"] <= op["ts"] < own["ts"] + own["dur"])
        name = own["name"].removeprefix(_OWN)
        found.append(KernelTime(name=name, launches=1, total_us=max(own["dur"] - inside, 0.1), custom=True))
    return found


def _totals(launches: list[KernelTime]) -> list[KernelTime]:
    totals = _summed(launches)
    others = [minor.model_copy(update={"name": "(others)", "operator": None}) for minor in totals[_MOST_KERNELS:]]
    return _summed(totals[:_MOST_KERNELS] + others)


def _summed(parts: list[KernelTime]) -> list[KernelTime]:
    """The slowest first."""
    totals: dict[tuple[str, str | None, bool], KernelTime] = {}
    for part in parts:
        key = (part.name, part.operator, part.custom)
        first = totals.get(key) or part.model_copy(update={"launches": 0, "total_us": 0})
        sums = {"launches": first.launches + part.launches, "total_us": first.total_us + part.total_us}
        totals[key] = first.model_copy(update=sums)
    return sorted(totals.values(), key=lambda kernel: -kernel.total_us)
