"""Loads the reference and the kernel from this folder, in the way that they were loaded to be judged."""

import functools
import importlib.util
import inspect
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

Values = dict[str, Any]

FOLDER = Path(__file__).resolve().parent
EVIDENCE = json.loads((FOLDER / "evidence.json").read_text(encoding="utf-8"))
SETUP = EVIDENCE["setup"]
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DTYPE = _DTYPES.get(SETUP["precision"])
RECORDING: Any = SETUP["recording"]
"""For a target of a workload: its configurations, and the ranges of its calls."""
IS_FUNCTION = SETUP["format"] == "gpumode"


@functools.cache
def problem() -> Any:
    sys.path.insert(0, str(FOLDER / "problem"))
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _run("reference" if IS_FUNCTION else f"{__name__}_problem", FOLDER / "problem" / SETUP["reference"])
    finally:  # From now on, the problem's files must not hide the caller's.
        sys.path.remove(str(FOLDER / "problem"))
        sys.path.append(str(FOLDER / "problem"))


@functools.cache
def kernel() -> Any:
    """Builds the kernel, which takes a minute or two the first time. torch keeps the build."""
    if shutil.which("ninja") is None:
        _add_to_path("PATH", Path(sys.executable).parent)
    if (FOLDER / "include").is_dir():
        _add_to_path("CPATH", FOLDER / "include")
        sys.path.append(str(FOLDER / "include"))
    path = FOLDER / SETUP["kernel"]
    if path.parent != FOLDER:
        sys.path.insert(0, str(path.parent))
    if any(
        re.search(r"#\s*include\s*[<\"](?:cutlass|cute)/", (FOLDER / x).read_text("utf-8")) for x in EVIDENCE["files"]
    ):
        for folder in _cutlass_headers():
            _add_to_path("CPATH", folder)
    names = {name: value for name, value in vars(problem()).items() if name[:2] != "__" and name != SETUP["class"]}
    return _run(f"{__name__}_kernel", path, {} if IS_FUNCTION else names) if path.suffix == ".py" else _build(path)


def cases() -> list[list[Values]]:
    """For each case that was checked: the keyword arguments of the constructor, and those that make its inputs."""
    shapes = getattr(problem(), "SHAPES", None) or [{}]
    if RECORDING:
        return [[{"instance": shape["instance"]}, {"call": shape["call"]}] for shape in shapes]
    return SETUP["cases"] or [[{}, {key: size for key, size in shape.items() if key != "weight"}] for shape in shapes]


def new_reference(init: Values) -> Any:
    if IS_FUNCTION:
        return problem().ref_kernel
    if SETUP["format"] == "captured":
        return problem().get_init_inputs(**init)[0]
    return _construct(problem().Model, init)


def new_kernel(init: Values, captured: Any = None) -> Any:
    """The kernel of a captured problem is made from a module, which it may change."""
    if IS_FUNCTION:
        return kernel().custom_kernel
    if captured is not None:
        return getattr(kernel(), SETUP["class"])(captured)
    made = getattr(kernel(), SETUP["class"], None) or getattr(problem(), "model_from", lambda _: None)(vars(kernel()))
    if made and SETUP["copies_weights"]:
        with torch.random.fork_rng(devices=[]):
            weights = new_reference(init).state_dict()
        (model := _construct(made, init)).load_state_dict(weights, strict=False)
        return model
    if made:
        return _construct(made, init)
    if SETUP["reference"] == "func_backward.py":
        problem().AutogradFunction.backward_fn = kernel().backward
    function = problem().AutogradFunction.apply if SETUP["reference"] == "func_backward.py" else kernel().forward
    model = _construct(problem().Model, init)
    model.forward = functools.partial(model.forward, fn=function)
    return model


def placed(model: Any, device: Any, dtype: torch.dtype | None = DTYPE) -> Any:
    return model.to(device, dtype) if isinstance(model, torch.nn.Module) else model


def precision_for(tensors: list[torch.Tensor]) -> torch.dtype | None:
    """Of those in which the kernel was verified, the one that these weights and inputs have."""
    verified = [_DTYPES.get(name) for name in (SETUP["precision"], *SETUP["other_precisions"])]
    return next((x.dtype for x in tensors if x.dtype in verified), None if None in verified else DTYPE)


def new_inputs(sizes: Values) -> tuple[tuple[Any, ...], Values]:
    """Positional and keyword arguments, drawn by the problem's own functions."""
    if IS_FUNCTION:
        return (problem().generate_input(**sizes),), {}
    if RECORDING:
        return problem().get_call(**sizes)
    keywords = problem().get_keyword_inputs(**sizes) if SETUP["format"] == "captured" else {}
    return tuple(problem().get_inputs(**_accepted(problem().get_inputs, sizes))), keywords


def _construct(constructor: Any, init: Values) -> Any:
    return constructor(*getattr(problem(), "get_init_inputs", list)(), **_accepted(problem().Model, init))


def _accepted(function: Any, values: Values) -> Values:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in values.items() if takes_any or name in parameters}


def _run(name: str, path: Path, predefined: Values | None = None) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(predefined or {})
    sys.modules[name] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _build(path: Path) -> Any:
    from torch.utils.cpp_extension import load

    source = path.read_text("utf-8")
    named = re.search(r"^[ \t]*PYBIND11_MODULE\s*\(\s*(?!TORCH_EXTENSION_NAME)(\w+)", source, re.M)
    name = named[1] if named else f"kernel_{EVIDENCE['sha256'][:12]}"
    sources = [str(FOLDER / each) for each in EVIDENCE["files"] if each.endswith((".cu", ".cpp"))]
    flags = [] if path.suffix == ".cu" else ["-O3"]
    return load(name, sources, extra_cflags=flags, extra_cuda_cflags=["-O3", "--use_fast_math"])


def _cutlass_headers() -> list[Path]:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        return []  # It may be among the export's own headers.
    return [Path(package.origin).with_name("source") / part for part in ("include", "tools/util/include")]


def _add_to_path(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(folder)]))
