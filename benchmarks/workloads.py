"""Small problems and candidates, each one new to every cache."""

import uuid
from pathlib import Path
from typing import Literal

Kind = Literal["cuda", "cpp", "triton", "torch"]
Fault = Literal["kernel typo", "host typo", "wrong", "raises", "hangs"]
EXPECTED: dict[Fault | None, str] = {
    None: "correct",
    "kernel typo": "compile_error",
    "host typo": "compile_error",
    "wrong": "incorrect",
    "raises": "runtime_error",
    "hangs": "timeout",
}
_FORWARD = "def forward(self, x):\n"
_FAULTS: dict[Fault, tuple[str, str]] = {
    "kernel typo": ("x[i] * scale", "x[i] * scael"),
    "host typo": ("return out;", "return otu;"),
    "wrong": (_FORWARD, f"{_FORWARD}        x = x + 1\n"),
    "raises": (_FORWARD, f"{_FORWARD}        x = x.view(3, 5, 7)\n"),
    "hangs": (_FORWARD, f"{_FORWARD}        while True: pass\n"),
}


def problem(number: int = 0) -> str:
    return _scaled(_read("problem.py"), number).replace("262_144", str(262_144 + 4099 * number))


def candidate(kind: Kind, fault: Fault | None = None, number: int = 0) -> str:
    """For `problem(number)`. Its kernel, its host code and its binding all differ from every other's."""
    if kind in ("triton", "torch"):
        source = _read(f"{kind}_candidate.py")
    else:
        declaration = "torch::Tensor run_VARIANT(torch::Tensor x, double scale);"
        cpp, cuda = (declaration, _read("kernel.cu")) if kind == "cuda" else (_read("kernel.cpp"), "")
        source = _read("inline_candidate.py").replace('"CPP_SOURCE"', f'"""{cpp}"""')
        source = source.replace('"CUDA_SOURCE"', f'"""{cuda}"""')
    if fault:
        source = source.replace(*_FAULTS[fault])
    return _scaled(source, number).replace("VARIANT", uuid.uuid4().hex[:12])


def _scaled(source: str, number: int) -> str:
    return source.replace("SCALE = 2.0", f"SCALE = {2 + number / 16}")


def _read(name: str) -> str:
    return (Path(__file__).with_name("workload") / name).read_text()
