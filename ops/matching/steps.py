"""The steps of a program, and how they are written as Python."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch


class Unexplained(Exception):
    """A value of the trace cannot be computed by the library's operators and the modules inside."""


class Expression(str):
    """Python code, such as `module.mlp.weight.T`."""

    __slots__ = ()


class Recognised(NamedTuple):
    operator: str
    """As `profile` lists it, such as `rms_norm`."""
    place: str
    """The path of its weight, or of its module."""
    module: str
    """The class of the module that computes it."""


@dataclass(eq=False)
class ProgramStep:
    """One call, of a kernel, of an ATen operator or of a module. Its arguments hold `Term`s."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    number: int
    """Of the last traced operator that it replaces. Steps run in that order."""
    recognised: list[Recognised] = field(default_factory=list)
    gains: bool = False
    """Whether it should beat what it replaces, at the traced sizes."""
    has_knobs: bool = False
    """Whether its operator's knobs matter, at the traced sizes."""
    requires: str | None = None
    """A condition on the call's sizes, under which alone it is right or quick."""
    covers: range = range(0)
    """The traced operators of a module's call that it stands for as a whole, whatever branches that takes."""
    counter: str | None = None
    """A tensor to add one to, after this step."""
    takes_counter: bool = False
    """Whether it can do that for an earlier step, through the keyword `counter`."""


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor in a program: a step's result with a `suffix` such as `[0]`, or without a step just that expression."""

    step: ProgramStep | None
    suffix: str
    shape: tuple[int, ...]
    """In the traced call."""
    dtype: torch.dtype

    def then(self, suffix: str, **changes: Any) -> "Term":
        return replace(self, suffix=self.suffix + suffix, **changes)


def terms_in(nested: Any) -> Iterator[Term]:
    if isinstance(nested, Term):
        yield nested
    elif isinstance(nested, tuple | list | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from terms_in(item)


def code_for(value: Any, names: Mapping[ProgramStep, str]) -> str:
    """Raises `Unexplained` for what has no such form."""
    if isinstance(value, Term):
        return (names[value.step] if value.step else "") + value.suffix
    if isinstance(value, Expression):
        return str(value)
    if type(value) in (type(None), bool, int, float, str, torch.dtype, torch.memory_format, torch.layout):
        return f"float('{value}')" if repr(value) in ("inf", "-inf", "nan") else repr(value)
    if type(value) is torch.device:
        return repr(value.type)  # A kernel runs with its own GPU as the current one.
    if type(value) is dict:
        return "{" + ", ".join(f"{code_for(x, names)}: {code_for(y, names)}" for x, y in value.items()) + "}"
    if type(value) in (list, tuple):
        items = ", ".join(code_for(item, names) for item in value)
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if hasattr(value, "_fields") and type(value).__module__.endswith(".reference"):
        defaults = value._field_defaults
        given = {x: y for x, y in value._asdict().items() if x not in defaults or y != defaults[x]}
        return call_code(f"{type(value).__module__.split('.')[-2]}_types.{type(value).__name__}", (), given, names)
    raise Unexplained(f"a {type(value).__name__} cannot be written as code")


def call_code(function: str, args: Any, kwargs: dict[str, Any], names: Mapping[ProgramStep, str]) -> str:
    given = [*(code_for(each, names) for each in args), *(f"{x}={code_for(y, names)}" for x, y in kwargs.items())]
    return f"{function}({', '.join(given)})"
