"""Loads a kernel and its problem from a package, in the way that they were loaded to be judged."""

import functools
import hashlib
import importlib.util
import inspect
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .manifest import MANIFEST, KernelManifest, PackageManifest
from .turns import LOCK

Keywords = dict[str, Any]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def read_manifest(package: Path) -> PackageManifest:
    return json.loads((package / MANIFEST).read_text(encoding="utf-8"))


@functools.cache
def open_kernel(package: Path, name: str) -> "Kernel":
    return Kernel(package, next(each for each in read_manifest(package)["kernels"] if each["name"] == name))


class Kernel:
    """One kernel of a package. Nothing is run or built until it is needed."""

    def __init__(self, package: Path, manifest: KernelManifest) -> None:
        self.package, self.manifest, self.folder = package, manifest, package / manifest["folder"]
        self.is_function = manifest["format"] == "gpumode"
        self.is_captured = manifest["format"] == "captured"
        self.matches: dict[Any, Any] = {}
        """The guard, or the refusal, for each call that was seen. All layers of a model get the same calls."""
        self._name = f"kernelloop_{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"
        self._module: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return open_kernel, (self.package, self.manifest["name"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self

    @functools.cached_property
    def problem(self) -> Any:
        folder = self.folder / "problem"
        sys.path.insert(0, str(folder))
        try:
            with seeded(0):
                name = "reference" if self.is_function else f"{self._name}_problem"
                return _run(name, folder / self.manifest["reference"])
        finally:  # From now on, the problem's files must not hide the caller's.
            sys.path.remove(str(folder))
            sys.path += [str(folder), str(folder / "source")]

    def module(self) -> Any:
        """Builds the kernel, which takes a minute or two the first time. torch keeps the build."""
        with LOCK:
            if self._module is None:
                try:
                    with torch.random.fork_rng(devices=[]):
                        self._module = self._load()
                except Exception as error:
                    self._module = error  # Or each layer would try the same build again.
        if isinstance(self._module, Exception):
            raise self._module
        return self._module

    def cases(self) -> list[list[Keywords]]:
        """For each case that was checked: the keyword arguments of the constructor, and those that make its inputs."""
        shapes = getattr(self.problem, "SHAPES", None) or [{}]
        if self.manifest["target_class"]:
            return [[{"instance": shape["instance"]}, {"call": shape["call"]}] for shape in shapes]
        return self.manifest["cases"] or [
            [{}, {x: size for x, size in each.items() if x != "weight"}] for each in shapes
        ]

    def new_reference(self, init: Keywords) -> Any:
        if self.is_function:
            return self.problem.ref_kernel
        if not self.manifest["has_test_data"]:
            raise ValueError("This package holds no weights. Pass your own module, or export it with --test-data.")
        return (
            self.problem.get_init_inputs(**init)[0] if self.is_captured else self._construct(self.problem.Model, init)
        )

    def new_candidate(self, init: Keywords, captured: Any = None) -> Any:
        """The kernel of a captured problem is made from a module, which it may change."""
        module, problem, manifest = self.module(), self.problem, self.manifest
        if self.is_function:
            return module.custom_kernel
        if self.is_captured:
            return getattr(module, manifest["entry_class"])(captured)
        made = getattr(module, manifest["entry_class"], None)
        made = made or getattr(problem, "model_from", lambda _: None)(vars(module))
        if made and manifest["copies_weights"]:
            with torch.random.fork_rng(devices=[]):
                weights = self.new_reference(init).state_dict()
            (model := self._construct(made, init)).load_state_dict(weights, strict=False)
            return model
        if made:
            return self._construct(made, init)
        if is_backward := manifest["reference"] == "func_backward.py":
            problem.AutogradFunction.backward_fn = module.backward
        model, function = self._construct(problem.Model, init), problem.AutogradFunction.apply if is_backward else None
        model.forward = functools.partial(model.forward, fn=function or module.forward)
        return model

    def new_inputs(self, sizes: Keywords) -> tuple[tuple[Any, ...], Keywords]:
        """Positional and keyword arguments, drawn by the problem's own functions."""
        problem = self.problem
        if self.is_function:
            return (problem.generate_input(**sizes),), {}
        if self.manifest["target_class"]:
            return problem.get_call(**sizes)
        keywords = problem.get_keyword_inputs(**sizes) if self.is_captured else {}
        return tuple(problem.get_inputs(**_accepted(problem.get_inputs, sizes))), keywords

    def _construct(self, constructor: Any, init: Keywords) -> Any:
        return constructor(*getattr(self.problem, "get_init_inputs", list)(), **_accepted(self.problem.Model, init))

    def _load(self) -> Any:
        if shutil.which("ninja") is None:
            _add_to_path("PATH", Path(sys.executable).parent)
        if (self.folder / "include").is_dir():
            _add_to_path("CPATH", self.folder / "include")
            sys.path.append(str(self.folder / "include"))
        path, files = self.folder / self.manifest["entry"], [self.folder / x for x in self.manifest["files"]]
        if any(re.search(r"#\s*include\s*[<\"](?:cutlass|cute)/", each.read_text("utf-8")) for each in files):
            for folder in _cutlass_headers():
                _add_to_path("CPATH", folder)
        inherited = {x: value for x, value in vars(self.problem).items() if x[:2] != "__"}
        inherited.pop(self.manifest["entry_class"], None)
        if path.suffix != ".py":
            return _build(path, files, f"kernel_{self.manifest['files'][self.manifest['entry']][:12]}")
        if path.parent == self.folder:
            return _run(f"{self._name}_kernel", path, {} if self.is_function else inherited)
        with _own_imports(path.parent):
            return _run(f"{self._name}_kernel", path, {} if self.is_function else inherited)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Borrows the CPU's generator. Two threads that did so at once would leave it seeded."""
    with LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def placed(model: Any, device: Any, precision: str | None) -> Any:
    return model.to(device, DTYPES.get(precision or "")) if isinstance(model, torch.nn.Module) else model


@contextmanager
def _own_imports(folder: Path) -> Iterator[None]:
    """A kernel's `utils.py` must be neither the caller's nor another kernel's, and must hide neither."""
    tops = {path.name.removesuffix(".py") for path in folder.iterdir()}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in [*sys.modules] if name.partition(".")[0] in tops}

    others = take_out()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        take_out()
        sys.modules.update(others)
        sys.path.remove(str(folder))
        sys.path.append(str(folder))


def _accepted(function: Any, values: Keywords) -> Keywords:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in values.items() if takes_any or name in parameters}


def _run(name: str, path: Path, predefined: Keywords | None = None) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(predefined or {})
    sys.modules[name] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _build(path: Path, files: list[Path], name: str) -> Any:
    from torch.utils.cpp_extension import load

    named = re.search(r"^[ \t]*PYBIND11_MODULE\s*\(\s*(?!TORCH_EXTENSION_NAME)(\w+)", path.read_text("utf-8"), re.M)
    sources, flags = [str(x) for x in files if x.suffix in (".cu", ".cpp")], [] if path.suffix == ".cu" else ["-O3"]
    return load(named[1] if named else name, sources, extra_cflags=flags, extra_cuda_cflags=["-O3", "--use_fast_math"])


def _cutlass_headers() -> list[Path]:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        return []  # It may be among the package's own headers.
    return [Path(package.origin).with_name("source") / part for part in ("include", "tools/util/include")]


def _add_to_path(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(folder)]))
