"""Runs a Python file as a module, and reads what it declares."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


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
