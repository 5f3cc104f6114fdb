"""Finds the Python code that a `forward` can reach, by the names in it, without running it."""

import ast
import dis
import functools
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..tensors.tree import attributes

Binding = tuple[Any, Any, str, Any]
"""A lookup function, where it looks, the name, and what it found."""

_LIBRARIES = {"torch", "numpy", "triton", *sys.stdlib_module_names} - {"__main__"}
"""Their functions do the same in every version, so only their names count."""
_DEEPEST_CONSTANT = 2


@dataclass
class ReachableCode:
    texts: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """The attributes that it may read."""
    bindings: list[Binding] = field(default_factory=list)
    """The methods, globals and constants that were followed. To replace one changes the code."""
    objects: list[Any] = field(default_factory=list)
    """The other things that it names, such as generators of random numbers."""

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(sorted(self.texts)).encode(errors="replace")).hexdigest()[:12]


class _Names(NamedTuple):
    """In one function."""

    used: frozenset[str]
    """All, as `getattr` may take a string too."""
    globals_read: frozenset[str]
    assigned: frozenset[str]
    """The variables, attributes and keys that it may write, which makes them state and no constants."""
    imported: frozenset[str]
    """The modules that it imports itself."""


_found: dict[tuple[Any, ...], ReachableCode] = {}


def reachable_code(start: Any, helpers: tuple[type, ...] = ()) -> ReachableCode:
    """From a function, or from a class's `forward`. Methods are looked up in that class and in the `helpers`."""
    known = _found.get((start, helpers))
    if known is None or not bindings_hold(known.bindings):
        search = _Search((start, *helpers) if isinstance(start, type) else helpers)
        if isinstance(start, type):
            search.follow_method(start, "forward")
        else:
            search.follow(start)
        known = _found[start, helpers] = search.code
    return known


def bindings_hold(bindings: list[Binding]) -> bool:
    for look_up, place, name, value in bindings:  # noqa: SIM110 (a generator would double the time)
        if look_up(place, name, None) is not value:
            return False
    return True


def constants_in(holder: Any, names: frozenset[str]) -> list[Binding]:
    """Those of a class or an object that have one of these names."""
    search = _Search(())
    search.follow_constants_in(holder, "", names)
    return search.code.bindings


def is_constant(value: Any) -> bool:
    return isinstance(value, int | float | str | None) or (type(value) is tuple and all(map(is_constant, value)))


class _Search:
    def __init__(self, owners: tuple[type, ...]) -> None:
        self.code, self._owners = ReachableCode(), owners
        self._seen: set[Any] = set()

    def follow_method(self, owner: type, name: str) -> None:
        """In every base class too, since `super()` may reach them."""
        for method in [vars(base)[name] for base in owner.__mro__ if name in vars(base)]:
            if (owner, name) not in self._seen and (found := getattr(owner, name, None)) is method:
                self.code.bindings.append((getattr, owner, name, found))
                self._seen.add((owner, name))
            self.follow(method, name)

    def follow(self, value: Any, name: str = "") -> None:
        if is_constant(value):
            self.code.texts.add(f"{name} = {value!r}")
        elif id(value) in self._seen:
            return
        elif isinstance(value, FunctionType):
            self._seen.add(id(value))
            self._follow_function(value)
        else:
            self._seen.add(id(value))
            self.code.objects.append(value)
            if isinstance(value, property | functools.partial | staticmethod | classmethod):
                self.follow(getattr(value, "fget", None) or getattr(value, "func", None) or value.__func__)  # pyright: ignore
            elif isinstance(value, type) and not is_library(value.__module__):  # Such as an autograd.Function.
                self.follow_method(value, "forward")
                self.follow_method(value, "backward")

    def _follow_function(self, function: FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")):
            if wrapped := getattr(function, "__wrapped__", None):
                self.follow(wrapped)
            return
        self.code.texts.add(_source_of(function.__code__))
        names, read, assigned, imported = _names_in(function.__code__)
        self.code.names |= names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                self.follow(value := cell.cell_contents, name)
                self.code.bindings += [(getattr, cell, "cell_contents", value)] * (name not in assigned)
                self.follow_constants_in(value, name, names - assigned)
        modules = [*map(sys.modules.get, imported)]
        for name in read & function.__globals__.keys():
            if _is_users_module(value := self._follow_global(function.__globals__, name, names - assigned)):
                modules += [self._follow_global(vars(value), x, names - assigned) for x in names & vars(value).keys()]
        self._watch_modules(modules, names - assigned)
        for owner in self._owners:
            for name in names:
                if not name.startswith("__") and not hasattr(sys.modules["torch"].nn.Module, name):
                    self.follow_method(owner, name)

    def _watch_modules(self, waiting: list[Any], read: frozenset[str]) -> None:
        """As in `package.settings.SCALE`. They are not in the digest, since another process may not load them."""
        seen = set()
        while waiting:
            if _is_users_module(module := waiting.pop()) and module not in seen:
                seen.add(module)
                found = {name: vars(module)[name] for name in read & vars(module).keys()}
                self.code.bindings += [(dict.get, vars(module), name, value) for name, value in found.items()]
                waiting += found.values()

    def _follow_global(self, namespace: dict[str, Any], name: str, read: frozenset[str]) -> Any:
        value = namespace[name]
        if not (isinstance(value, ModuleType) or name.startswith("__")):
            self.code.bindings.append((dict.get, namespace, name, value))
            self.follow(value, name)
            self.follow_constants_in(value, name, read)
        return value

    def follow_constants_in(self, holder: Any, path: str, read: frozenset[str], depth: int = 0) -> None:
        """Those under the names that are `read`, in a dict, an object or a class, such as a global config."""
        look_up: Any
        if isinstance(holder, dict):
            look_up, names = dict.get, read & dict.keys(holder)
        else:
            kind = holder if isinstance(holder, type) else type(holder)
            classes = [vars(base) for base in kind.__mro__ if not is_library(base.__module__)]
            fixed = (name for held in classes for name in read & held.keys() if not hasattr(held[name], "__get__"))
            look_up, names = getattr, (read & attributes(holder).keys()).union(fixed)
        for name in (each for each in names if not each.startswith("__")):
            if is_constant(value := look_up(holder, name, None)):
                self.code.bindings.append((look_up, holder, name, value))
                self.follow(value, f"{path}.{name}")
            elif depth < _DEEPEST_CONSTANT:
                self.code.bindings.append((look_up, holder, name, value))
                self.follow_constants_in(value, f"{path}.{name}", read, depth + 1)


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_library(value.__name__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


@functools.cache
def _names_in(code: CodeType) -> _Names:
    names = {x for each in _nested(code) for x in (*each.co_names, *each.co_consts) if isinstance(x, str)}
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    read, written = ({x.argval for x in steps if x.opname == kind} for kind in ("LOAD_GLOBAL", "STORE_GLOBAL"))
    assigned = {x.argval for x in steps if x.opname in ("STORE_ATTR", "STORE_DEREF")}
    targets = [x.positions for x in steps if x.opname == "STORE_SUBSCR"]
    keys = (x for x in steps if x.opname == "LOAD_CONST" and isinstance(x.argval, str))
    assigned |= {x.argval for x in keys if any(_lies_in(x.positions, target) for target in targets)}
    imported = frozenset(x.argval for x in steps if x.opname == "IMPORT_NAME")
    return _Names(frozenset(filter(str.isidentifier, names)), frozenset(read - written), frozenset(assigned), imported)


def _lies_in(inner: Any, outer: Any) -> bool:
    """Both are places in the source."""
    if None in (inner.col_offset, outer.col_offset):
        return False
    return (
        (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset) <= (outer.end_lineno, outer.end_col_offset)
    )


def _source_of(code: CodeType) -> str:
    """Without comments and layout. Bytecode would differ between versions of Python."""
    try:
        return (code.co_name == "<lambda>" and _lambda_text(code)) or _normalized(inspect.getsource(code))
    except (OSError, SyntaxError):
        return f"{code.co_name} without source {code.co_names} {[x for x in code.co_consts if is_constant(x)]}"


def _lambda_text(code: CodeType) -> str | None:
    """`inspect` gives its whole line, which may hold another one, or be only a part of a statement."""
    loads = [x.positions for x in dis.get_instructions(code) if x.opname.startswith("LOAD_")]
    on_its_line = (x for x in _lambdas_in("".join(inspect.findsource(code)[0])) if x.lineno == code.co_firstlineno)
    # The last is the innermost.
    return [None, *(ast.unparse(x) for x in on_its_line if loads and all(_lies_in(each, x) for each in loads))][-1]


@functools.lru_cache(maxsize=32)
def _lambdas_in(source: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]


@functools.cache
def _normalized(source: str) -> str:
    tree = ast.parse(f"if 1:\n{textwrap.indent(source, ' ')}")
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body[0] = ast.Pass()
    return ast.unparse(tree)
