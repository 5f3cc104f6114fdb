"""Runs a Python file as a module, and reads what it declares."""

import importlib.util
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_problem_folders: list[Path] = []


def new_module(name: str, path: Path, predefined: dict[str, Any] | None = None) -> ModuleType:
    """Registered and tied to a real file, as Triton's and torch's compilers need, but not yet run."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    vars(module).update(predefined or {})
    sys.modules[name] = module
    return module


def run_file(name: str, path: Path, predefined: dict[str, Any] | None = None) -> ModuleType:
    module = new_module(name, path, predefined)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def own_definitions(module: ModuleType) -> dict[str, Any]:
    """The classes and functions that the module defines, and did not import or inherit."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type | FunctionType) and value.__module__ == module.__name__
    }


def import_from(folder: Path) -> None:
    """Lets a problem import its own files, in place of those of any problem loaded before it."""
    while _problem_folders:
        previous = _problem_folders.pop()
        sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(previous)]
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.startswith(f"{previous}/"):
                del sys.modules[name]
    _problem_folders.append(folder)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
