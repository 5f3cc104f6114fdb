"""The user's overrides of a problem's sizes. Free of torch."""

import ast
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from kernelloop.errors import ProblemError

from ..text import parse_python

Values = dict[str, Any]


class Configuration(NamedTuple):
    init: Values
    """Keyword arguments of `Model`."""
    inputs: Values
    """Keyword arguments of `get_inputs`."""


def with_sizes(values: Values, sizes: Mapping[str, Any]) -> Values:
    return {name: sizes.get(name, value) for name, value in values.items()}


def check_size_names(sizes: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := sorted(name for name in sizes if name not in known):
        names = ", ".join(sorted(known)) or "none"
        raise ProblemError(f"The problem has no size named {', '.join(unknown)}. It has: {names}.", "unknown_size")


def source_with_sizes(source: str, sizes: dict[str, int | list[int]]) -> str:
    """The problem's source with the user's sizes written in, for a copy of the reference."""
    tree = parse_python(source)
    lines = source.split("\n")
    for statement in reversed(tree.body if tree else []):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            for name in sorted({node.id for node in names if isinstance(node.ctx, ast.Store)} & sizes.keys()):
                size = sizes[name]
                lines.insert(statement.end_lineno or 0, f"{name} = {tuple(size) if isinstance(size, list) else size!r}")
    return "\n".join(lines)
