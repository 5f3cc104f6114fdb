"""Tells a problem's format from its content, and which files belong to it. Nothing here runs the problem."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from kernelloop.errors import ProblemError

from ..formats.gpumode.manifest import MANIFEST, parse_manifest
from ..spec import Format, Problem
from ..text import MAX_SOURCE_BYTES, clean_source, decode_source, is_native, parse_python

CAPTURE_MANIFEST = "capture.json"
_USUAL_ENTRIES = ("problem.py", "func_forward.py", "func_backward.py", "reference.py")
_ROBUST_FILES = ("func_forward.py", "func_backward.py", "config_forward.json", "config_backward.json")
_DEFINES_INPUTS = re.compile(r"^def get_inputs\b", re.MULTILINE)
_SWAPPED = "looks like a candidate, not a problem. Are the arguments swapped? The problem comes first."


class FolderFiles(Mapping[str, bytes]):
    """Files by relative path, read when asked for from the first of the folders that has them."""

    def __init__(self, *roots: Path) -> None:
        self._roots = roots

    def locate(self, path: str) -> Path | None:
        # Unlike Path.is_file, this does not raise on a name that is too long or not permitted.
        return next((root / path for root in self._roots if os.path.isfile(root / path)), None)  # noqa: PTH113

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and self.locate(path) is not None

    def __getitem__(self, path: str) -> bytes:
        if found := self.locate(path):
            return found.read_bytes()
        raise KeyError(path)

    def __iter__(self) -> Iterator[str]:
        """The top level only: deeper files are found by name."""
        return iter({path.name for root in self._roots for path in root.iterdir() if path.is_file()})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def recognize(name: str, files: Mapping[str, bytes], entry: str | None = None) -> Problem:
    """The problem in `files`, which are read only as far as they are needed."""
    try:
        return _recognize(name, files, entry)
    except ValidationError as error:
        raise ProblemError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _recognize(name: str, files: Mapping[str, bytes], entry: str | None) -> Problem:
    if entry is None and MANIFEST in files:
        return _gpumode(name, files)
    if entry in (None, "problem.py") and CAPTURE_MANIFEST in files and "problem.py" in files:
        return _captured(name, files)
    entry = entry or _find_entry(name, files)
    source = _python_source(entry, files[entry])
    form = _format_of(entry, source)
    if form == "robust_kbench":
        return _robust_kbench(name, files, entry, source)
    # One name for the entry, so that equal problems have equal digests.
    return Problem(name=name, format=form, files=needed_files(entry, source, files) | {"problem.py": source.encode()})


def _find_entry(name: str, files: Mapping[str, bytes]) -> str:
    for entry in _USUAL_ENTRIES:
        if entry in files:
            return entry
    scripts = sorted(path for path in files if path.endswith(".py") and "/" not in path)
    found = [path for path in scripts if _DEFINES_INPUTS.search(clean_source(decode_source(files[path])))]
    if len(found) == 1 or len(scripts) == 1:
        return (found or scripts)[0]
    if found:
        raise ProblemError(f"{name} holds {len(found)} problems. Name one file, such as {found[0]}.")
    raise ProblemError(
        f"{name} holds no problem: there is no problem.py, func_forward.py, {MANIFEST} or file with get_inputs(). "
        "For a whole checkout, use `kernelloop problems import`."
    )


def _python_source(path: str, data: bytes) -> str:
    if len(data) > MAX_SOURCE_BYTES:
        raise ProblemError(f"{path} is larger than {MAX_SOURCE_BYTES // 10**6} MB.", "too_large")
    source = clean_source(decode_source(data))
    if not source.strip() or "\0" in source:
        raise ProblemError(f"{path} is {'not a text file' if source.strip() else 'empty'}.")
    return source


def _syntax_tree(path: str, source: str) -> ast.Module:
    if tree := parse_python(source):
        return tree
    if is_native(source):
        raise ProblemError(f"{path} is CUDA or C++, so it {_SWAPPED}", "swapped_arguments")
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise ProblemError(f"{path}, line {error.lineno}: {error.msg}", "syntax_error") from None
    except (RecursionError, MemoryError):
        raise ProblemError(f"{path} is nested too deeply for Python to read.", "syntax_error") from None


def _format_of(path: str, source: str) -> Format:
    tree = _syntax_tree(path, source)
    names = set(global_names(tree))
    form: Format = "kernelbench"
    if _forward_takes_fn(tree):
        form = "sakana" if "get_init_inputs" in names else "robust_kbench"
    required = ["Model", "get_inputs"] + ([] if form == "robust_kbench" else ["get_init_inputs"])
    missing = [name for name in required if name not in names]
    if not missing or "*" in names:
        return form
    if names & {"ModelNew", "custom_kernel"}:
        raise ProblemError(f"{path} {_SWAPPED}", "swapped_arguments")
    if "generate_input" in names:
        raise ProblemError(f"{path} is part of a GPU MODE task. Give the folder that holds its {MANIFEST}.")
    raise ProblemError(
        f"{path} does not define {' or '.join(missing)}. A problem defines the class Model, "
        "get_init_inputs() for its constructor and get_inputs() for its forward().",
        "missing_function",
    )


def global_names(node: ast.AST) -> Iterator[str]:
    """The names that a module binds at its top level."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child.name
        elif isinstance(child, ast.alias):
            yield child.asname or child.name
        elif isinstance(child, ast.Name):
            if isinstance(child.ctx, ast.Store):
                yield child.id
        elif not isinstance(child, ast.expr) or isinstance(child, ast.Tuple):
            yield from global_names(child)


def _forward_takes_fn(tree: ast.Module) -> bool:
    """Sakana's swap point: `Model.forward(..., fn=reference_function)`."""
    models = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Model"]
    methods = [node for model in models for node in model.body if isinstance(node, ast.FunctionDef)]
    return any(
        argument.arg == "fn"
        for method in methods
        if method.name == "forward"
        for argument in method.args.args + method.args.kwonlyargs
    )


def needed_files(entry: str, source: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The modules in `files` that `entry` imports, directly or not, and the data files that they name."""
    needed: dict[str, bytes] = {}
    pending = [(entry, source)]
    while pending:
        importer, text = pending.pop()
        for path in _mentioned_paths(importer, parse_python(text) or ast.Module([], [])):
            if path == entry or path in needed or path not in files:
                continue
            needed[path] = files[path]
            if path.endswith(".py"):
                pending.append((path, clean_source(decode_source(needed[path]))))
                needed[path] = pending[-1][1].encode()
    return needed


def _mentioned_paths(importer: str, tree: ast.Module) -> Iterator[str]:
    package = PurePosixPath(importer).parent.parts
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"\w[\w ./-]{0,200}\.\w+", node.value) and ".." not in node.value:
                yield PurePosixPath(*package, node.value).as_posix()
        elif isinstance(node, ast.Import | ast.ImportFrom):
            base: tuple[str, ...] = ()
            if isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                base += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                parts = base + tuple(alias.name.split("."))
                for depth in range(1, len(parts) + 1):
                    yield "/".join(parts[:depth]) + ".py"
                    yield "/".join(parts[:depth]) + "/__init__.py"


def _robust_kbench(name: str, files: Mapping[str, bytes], entry: str, source: str) -> Problem:
    kept = needed_files(entry, source, files)
    if entry in _ROBUST_FILES:
        kept |= {path: _python_source(path, files[path]).encode() for path in _ROBUST_FILES if path in files}
    else:
        entry = "func_backward.py" if re.search(r"^class AutogradFunction\b", source, re.M) else "func_forward.py"
    return Problem(name=name, format="robust_kbench", entry=entry, files=kept | {entry: source.encode()})


def _captured(name: str, files: Mapping[str, bytes]) -> Problem:
    try:
        listed = [str(path) for path in json.loads(decode_source(files[CAPTURE_MANIFEST]))["files"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ProblemError(f"{CAPTURE_MANIFEST} is damaged. Capture the module again.") from None
    if missing := [path for path in listed if path not in files]:
        raise ProblemError(f"The captured folder lacks {', '.join(missing[:5])}. Capture the module again.")
    source = _python_source("problem.py", files["problem.py"])
    kept = needed_files("problem.py", source, files) | {path: files[path] for path in [*listed, CAPTURE_MANIFEST]}
    return Problem(name=name, format="captured", files=kept | {"problem.py": source.encode()})


def _gpumode(name: str, files: Mapping[str, bytes]) -> Problem:
    text = decode_source(files[MANIFEST]).replace("\r\n", "\n")
    kept = {MANIFEST: text.encode()}
    for file in parse_manifest(text).task_files():
        # A task that has been stored or uploaded already has its files side by side.
        path = next((path for path in (file.source, file.name) if path in files), None)
        if path is None:
            raise ProblemError(f"{MANIFEST} lists {file.source}, which is missing. Is the checkout complete?")
        kept[file.name] = clean_source(decode_source(files[path])).encode() if path.endswith(".py") else files[path]
    if "reference.py" not in kept:
        raise ProblemError(f"{MANIFEST} lists no reference.py.")
    names = set(global_names(_syntax_tree("reference.py", kept["reference.py"].decode())))
    missing = [name for name in ("generate_input", "check_implementation") if name not in names]
    if missing and "*" not in names:
        raise ProblemError(f"reference.py does not define {' or '.join(missing)}.", "missing_function")
    return Problem(name=name, format="gpumode", entry="reference.py", files=kept)
