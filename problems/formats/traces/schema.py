"""What their files hold, as far as we need it. Other fields are ignored. Free of torch."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: float(base) ** power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


class Axis(BaseModel):
    type: Literal["const", "var", "expr"]
    value: NonNegativeInt | None = None
    expression: str | None = Field(default=None, max_length=500)


class TensorSpec(BaseModel):
    shape: list[str | int] | None
    """Null for a scalar."""
    dtype: str
    description: str | None = None


class Definition(BaseModel):
    name: str
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, Axis]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec] = Field(min_length=1)
    reference: str
    custom_inputs_entrypoint: str | None = None

    def axis_values(self, given: dict[str, int]) -> dict[str, int]:
        """Raises `ValueError` for one that has no value."""
        values = {name: axis.value for name, axis in self.axes.items() if axis.value is not None} | given
        pending = {name: axis.expression or "" for name, axis in self.axes.items() if axis.type == "expr"}
        while pending:
            # One may need another that is listed after it.
            ready = (name for name, text in pending.items() if pending.keys().isdisjoint(re.findall(r"\w+", text)))
            name = next(ready, next(iter(pending)))
            values[name] = size_of(pending.pop(name), values)
        if missing := [name for name in self.axes if name not in values]:
            raise ValueError(f"it gives no value to the axis {missing[0]}")
        return values


class InputSource(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"] = "random"
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class MatchRule(BaseModel):
    max_atol: float = 1e-2
    max_rtol: float = 1e-2
    required_matched_ratio: float = 0.99
    max_error_cap: float | None = None
    allow_negative_inf: bool = False


class TraceWorkload(BaseModel):
    uuid: str
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, InputSource]
    tolerance: MatchRule = MatchRule()


def size_of(expression: str | int, axes: dict[str, int]) -> int:
    """Of a number, an axis's name, or arithmetic on those. Raises `ValueError`."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return axes[name]
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](value(operand))
        raise TypeError

    try:
        size = (
            axes[expression]
            if isinstance(expression, str) and expression in axes
            else value(ast.parse(str(expression)[:500], mode="eval").body)
        )
        if size == int(size) >= 0:
            return int(size)
    except (SyntaxError, KeyError, TypeError, ArithmeticError, RecursionError, MemoryError):
        pass
    raise ValueError(f"{str(expression)[:80]!r} is not a size that its axes give")
