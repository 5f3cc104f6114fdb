"""Knobs: `KNOBS = {"THREADS": [128, 256]}` beside a module-level `THREADS = 256`. Read without running the file."""

import ast
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...problems.text import parse_python

Value = int | float | bool | str
MOST_KNOBS, MOST_VALUES = 16, 32


@dataclass(frozen=True)
class Knob:
    name: str
    value: Value
    choices: tuple[Value, ...]


def read_knobs(source: str) -> list[Knob]:
    """The knobs that can be turned. What is declared in another form is passed over."""
    values = {name: _literal(node) for name, node in _assignments(source).items()}
    declared = values.get("KNOBS")
    return [
        Knob(name, values[name], tuple(dict.fromkeys(choices))[:MOST_VALUES])
        for name, choices in (declared.items() if isinstance(declared, dict) else ())
        if _is_value(values.get(name)) and isinstance(choices, list | tuple) and all(map(_is_value, choices))
    ][:MOST_KNOBS]


def set_knobs(source: str, values: Mapping[str, Value]) -> str:
    """The source with only those assignments changed."""
    nodes = _assignments(source)
    lines = source.encode().splitlines(keepends=True)  # The parser counts columns in bytes.
    for name in sorted(values, key=lambda name: (nodes[name].lineno, nodes[name].col_offset), reverse=True):
        node = nodes[name]
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        text = repr(values[name]).encode()
        lines[first : last + 1] = [lines[first][: node.col_offset] + text + lines[last][node.end_col_offset :]]
    return b"".join(lines).decode()


@functools.lru_cache(maxsize=8)
def _assignments(source: str) -> dict[str, ast.expr]:
    """The tuner asks again whenever the loop has room for a proposal."""
    tree = parse_python(source)
    found: dict[str, ast.expr] = {}
    for statement in tree.body if tree else ():
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found[name] = value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(items)) if len(targets) == len(items):
                found |= {
                    name.id: item for name, item in zip(targets, items, strict=True) if isinstance(name, ast.Name)
                }
    return found


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return None


def _is_value(value: object) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
