"""What a Python file defines, and which other files it needs. Nothing here runs it."""

import ast
import re
import symtable
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from ..blobs import Content, FileSet, content_of
from ..text import clean_source, decode_source, parse_python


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


def needed_files(entry: str, source: str, files: Mapping[str, bytes]) -> FileSet:
    """The modules in `files` that `entry` imports, directly or not, and the data files that they name."""
    needed: dict[str, Content] = {}
    pending = [(entry, source)]
    while pending:
        importer, text = pending.pop()
        for path in _mentioned_paths(importer, parse_python(text) or ast.Module([], [])):
            if path == entry or path in needed or path not in files:
                continue
            needed[path] = content_of(files, path)
            if path.endswith(".py"):
                pending.append((path, clean_source(decode_source(files[path]))))
                needed[path] = pending[-1][1].encode()
    return FileSet(needed)


def excerpt(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Those of a module's statements that `names` depend on."""
    binding = {name: each for each in statements for name in global_names(ast.Module([each], []))}
    needed = {each for each in statements if _is_always_needed(each)}
    pending = list(names)
    while pending:
        name = pending.pop()
        last = binding.get(name)
        # A definition replaces earlier ones, but `size *= 2` and `import a.b` build on them.
        earlier = [] if isinstance(last, ast.ClassDef | ast.FunctionDef) else statements
        for each in [last, *(each for each in earlier if name in global_names(ast.Module([each], [])))]:
            if each is not None and each not in needed:
                needed.add(each)
                pending += _free_names(each)
    return [each for each in statements if each in needed]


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


def _is_always_needed(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (
        statement.module == "__future__" or statement.names[0].name == "*"
    )


def _free_names(statement: ast.stmt) -> set[str]:
    """The globals that it reads. An argument called `model` is not the script's `model`."""
    names, tables = set(), [symtable.symtable(ast.unparse(statement), "script", "exec")]
    while tables:
        table = tables.pop()
        names |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        tables += table.get_children()
    return names
