"""Chooses what to show of the code that a reference calls: the model's arithmetic, and not a library's plumbing."""

import re
from dataclasses import dataclass
from typing import NamedTuple


class _Function(NamedTuple):
    module: str
    name: str
    text: str


@dataclass(frozen=True)
class CalledCode:
    shown: list[str]
    """Whole functions, in the order of their first calls."""
    left_out: list[str]
    """The names of the others."""


def choose_called(called: list[str], most_characters: int) -> CalledCode:
    """Picks the functions to show, within a budget: `forward` methods first, then the shortest.

    Each text opens with `# MODULE: NAME`.
    """
    headings = (text.partition("\n")[0].removeprefix("# ").partition(": ") for text in called)
    functions = [_Function(module, name, text) for (module, _, name), text in zip(headings, called, strict=True)]
    chosen, room = set[_Function](), most_characters
    for function in sorted(_of_the_model(functions), key=lambda x: (not x.name.endswith(".forward"), len(x.text))):
        if len(function.text) <= room:
            chosen.add(function)
            room -= len(function.text)
    left_out = [x.name for x in functions if x not in chosen and not _is_hook(x)]
    return CalledCode([x.text for x in functions if x in chosen], left_out)


def _of_the_model(functions: list[_Function]) -> list[_Function]:
    """The functions that belong to the model.

    They are those of a Python module with a forward function, those of a package that has no such module, and the ones
    that these call by name.
    """
    models = {x.module for x in functions if x.name.endswith("forward") and not _is_hook(x)}
    packages = {module.partition(".")[0] for module in models}
    found = [x for x in functions if x.module in models or x.module.partition(".")[0] not in packages]
    for function in functions:  # A caller comes before what it calls.
        call = rf"\b{re.escape(function.name.rpartition('.')[2])}\("
        if function not in found and not _is_hook(function) and any(re.search(call, x.text) for x in found):
            found.append(function)
    return found


def _is_hook(function: _Function) -> bool:
    """A decorator's wrapper, or what Python calls for an attribute or an item."""
    return "<locals>" in function.name or function.name.endswith(("__getattribute__", "__getattr__", "__getitem__"))
