"""Finds the user's own source files behind a captured module. Installed packages are left where they are."""

import ast
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kernelloop.errors import ProblemError

from ..captured.storage import SCRIPT_MODULE
from ..formats.imports import excerpt, global_names, needed_files
from ..source.recognize import FolderFiles
from ..text import decode_source, parse_python
from .installed import is_installed

_LARGEST_DATA_FILE = 1_000_000
"""A larger file that the code names is taken for a checkpoint, whose tensors are saved anyway."""


def local_sources(definitions: Iterable[Any]) -> dict[str, bytes]:
    """The files that define these classes and functions, and all that they import, by path from an import root."""
    definitions = list(definitions)
    modules = {definition.__module__ for definition in definitions}
    in_script = {each.__qualname__.split(".")[0] for each in definitions if each.__module__ == "__main__"}
    script = _script_excerpt(in_script) if in_script else ""
    imports = "".join(f"import {name}\n" for name in sorted(modules - {"__main__", None}))
    entry = f"{SCRIPT_MODULE}.py"
    files = dict(needed_files(entry, f"{script}\n{imports}", _LocalFiles(*_import_roots())))
    return files | ({entry: script.encode()} if script else {})


def listing(definitions: Iterable[Any]) -> list[str]:
    """The source of each definition that is the user's own, base classes included."""
    found: dict[str, None] = {}
    for definition in definitions:
        for each in getattr(definition, "__mro__", [definition]):
            file = getattr(sys.modules.get(each.__module__), "__file__", None)
            if file is None or is_installed(Path(file)):
                continue
            try:
                found[f"[{each.__module__.replace('__main__', SCRIPT_MODULE)}]\n{inspect.getsource(each)}"] = None
            except (OSError, TypeError):
                continue
    return list(found)


class _LocalFiles(FolderFiles):
    def locate(self, path: str) -> Path | None:
        found = super().locate(path)
        if found is None or path.startswith("kernelloop/") or is_installed(found):
            return None
        return found if found.suffix in (".py", ".so") or found.stat().st_size <= _LARGEST_DATA_FILE else None


def _import_roots() -> list[Path]:
    """The folders of the loaded packages come first: an editable install may be on no path."""
    roots = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and "." not in name and name != "kernelloop" and Path(file).is_absolute():
            roots.append(Path(file).parents[1 if Path(file).name == "__init__.py" else 0])
    roots += [Path(entry).absolute() for entry in sys.path]
    return [root for root in dict.fromkeys(roots) if not is_installed(root)]


def _script_excerpt(names: set[str]) -> str:
    """The statements of the running script or notebook that `names` depend on. The rest must not run again."""
    main = sys.modules["__main__"]
    file = Path(getattr(main, "__file__", None) or "")
    cells = [decode_source(file.read_bytes())] if file.is_file() else getattr(main, "In", [])
    statements = [statement for cell in cells if (tree := parse_python(cell)) for statement in _unguarded(tree.body)]
    if missing := sorted(names - {*global_names(ast.Module(statements, []))}):
        raise ProblemError(f"The source of `{missing[0]}` cannot be found. Define it in a file.", "not_capturable")
    kept = excerpt(statements, names)
    for each in kept:
        if isinstance(each, ast.ImportFrom) and each.level and main.__package__:  # Run by `python -m`.
            package = main.__package__.rsplit(".", each.level - 1)[0]
            each.module, each.level = ".".join(filter(None, [package, each.module])), 0
    return "\n\n".join(map(ast.unparse, kept)) + "\n"


def _unguarded(body: list[ast.stmt]) -> list[ast.stmt]:
    guards = [each for each in body if isinstance(each, ast.If) and "__main__" in ast.unparse(each.test)]
    return [inner for each in body for inner in (each.body if isinstance(each, ast.If) and each in guards else [each])]
