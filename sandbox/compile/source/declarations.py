"""Parses a file into its top-level declarations, and says on which side of the launch each one lives.

Bodies are not parsed. The compilers check those; we need only each declaration's extent, names and execution space.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from .effort import Unsplittable, spend
from .tokens import Token, closing, closing_angle, words_of

UNNAMED = "anonymous"
"""The name that we give to an unnamed namespace, since its kernels must link between two units."""
_ATTRIBUTES = {
    *("__launch_bounds__", "__cluster_dims__", "__maxnreg__", "__align__", "__builtin_align__", "__attribute__"),
    *("alignas", "decltype", "__declspec", "noexcept", "requires", "C10_LAUNCH_BOUNDS_1", "C10_LAUNCH_BOUNDS_2"),
}
_CLASS_KEYS = {"struct", "class", "union", "enum"}
_MEMORY_SPACES = {"__device__", "__constant__", "__shared__"}
_TORCH_MACROS = {"C10_DEVICE": {"__device__"}, "C10_HOST_DEVICE": {"__host__", "__device__"}}


class DeclarationKind(Enum):
    DIRECTIVE = auto()
    SCOPE = auto()
    """The opening or the closing of a namespace or an `extern "C"` block."""
    KERNEL = auto()
    DEVICE_FUNCTION = auto()
    DEVICE_VARIABLE = auto()
    HOST = auto()
    """A host function, or a variable that can change."""
    SHARED = auto()
    """Usable on both sides: types, constants, `constexpr` and `__host__ __device__` functions."""


@dataclass
class Declaration:
    kind: DeclarationKind
    tokens: Sequence[Token]
    names: list[Token] = field(default_factory=list)
    """What it declares. For a member defined outside its class, also the class."""
    is_function: bool = False
    body: int | None = None
    """The index in `tokens` of the brace that opens a function's or a class's body."""
    scope: tuple[str, ...] = ()

    @property
    def head(self) -> Sequence[Token]:
        return self.tokens[: self.body]

    @property
    def is_template(self) -> bool:
        """Whether it is a primary template, and not a specialisation or an explicit instantiation."""
        texts = [token.text for token in self.tokens[:3]]
        return texts[:2] == ["template", "<"] and texts[2:] != [">"]

    def declares(self) -> set[str]:
        return {name.text for name in self.names}


class Macros:
    """The file's own macros. One that is defined several times stands for all its definitions."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.bodies: dict[str, set[str]] = {name: set(words) for name, words in _TORCH_MACROS.items()}
        self.with_arguments: set[str] = set()
        for token in tokens:
            if token.text == "#define" and token.parts:
                name, *rest = token.parts
                texts = {part.text for part in rest if part.kind != "literal"}
                if rest and rest[0].text == "(" and rest[0].start == name.end:
                    self.with_arguments.add(name.text)
                    texts -= words_of(rest[: closing(rest, 0)])
                self.bodies.setdefault(name.text, set()).update(texts)

    def expand(self, texts: Iterable[str]) -> set[str]:
        """These, and every word and mark that the macros among them can produce."""
        seen = set(texts)
        pending = list(seen)
        while pending:
            new = (body := self.bodies.get(pending.pop(), set())) - seen
            seen |= new
            pending += new
            spend(1 + len(body))
        return seen


def parse(tokens: Sequence[Token], macros: Macros) -> Iterator[Declaration]:
    scopes: list[tuple[str, ...]] = [()]
    index = 0
    while index < len(tokens):
        if tokens[index].kind == "directive":
            found = Declaration(DeclarationKind.DIRECTIVE, tokens[index : index + 1])
        elif tokens[index].text == "}":
            if len(scopes) == 1:
                raise Unsplittable("its brackets do not balance")
            scopes.pop()
            found = Declaration(DeclarationKind.SCOPE, tokens[index : index + 1])
        elif opening := _scope_opening(tokens, index):
            names = [token.text for token in opening if token.kind == "word"]
            own = [] if names[0] == "extern" else names[names.index("namespace") + 1 :] or [UNNAMED]
            scopes.append((*scopes[-1], *own))
            spend(len(scopes[-1]))
            found = Declaration(DeclarationKind.SCOPE, opening)
        else:
            found = _macro_call(tokens, index, macros) or _classify(_Scanner(tokens, index, macros).scan(), macros)
        found.scope = scopes[-1]
        index += len(found.tokens)
        yield found
    if len(scopes) > 1:
        raise Unsplittable("its brackets do not balance")


def check_conditionals(tokens: Sequence[Token]) -> None:
    """Refuses an `#if` whose branches do not each balance their brackets.

    We read every branch as if it were taken, which is sound only if they do.
    """
    depth, outer = 0, []
    for token in tokens:
        depth += (token.text in ("(", "{")) - (token.text in (")", "}"))
        if token.text.startswith("#if"):
            outer.append(depth)
        elif token.text.startswith(("#el", "#endif")):
            if not outer or outer[-1] != depth:
                raise Unsplittable("an #if block opens or closes a bracket")
            if token.text == "#endif":
                outer.pop()


def _scope_opening(tokens: Sequence[Token], index: int) -> Sequence[Token]:
    texts = [token.text for token in tokens[index : index + 24]]
    if texts[0] == "extern" and texts[1:3] in (['"C"', "{"], ['"C++"', "{"]):
        return tokens[index : index + 3]
    if texts[0] == "namespace" or texts[:2] == ["inline", "namespace"]:
        end = next((offset for offset, text in enumerate(texts) if text in ("{", "=", ";")), 0)
        if texts[end] == "{":
            return tokens[index : index + end + 1]
    return ()


def _macro_call(tokens: Sequence[Token], index: int, macros: Macros) -> Declaration | None:
    """A macro that stands for whole declarations. We cannot see their names, so any word might be one."""
    name = tokens[index].text
    produced = macros.expand([name])
    if not produced & {";", "{"}:
        return None
    called = name in macros.with_arguments and index + 1 < len(tokens) and tokens[index + 1].text == "("
    own = tokens[index : (closing(tokens, index + 1) if called else index) + 1]
    produced = macros.expand(token.text for token in own)
    if produced & {"__global__", "__constant__"} or {"__device__", "__host__"} <= produced:
        raise Unsplittable(f"the macro {name} declares device code")
    return Declaration(DeclarationKind.DEVICE_FUNCTION if "__device__" in produced else DeclarationKind.HOST, own)


class _Scanner:
    """Finds where one declaration ends, and what it names."""

    def __init__(self, tokens: Sequence[Token], start: int, macros: Macros) -> None:
        self._tokens, self._start, self._macros = tokens, start, macros
        self._found = Declaration(DeclarationKind.SHARED, ())
        self._last: list[Token] = []
        """The latest name outside brackets, with its qualifiers."""
        self._is_class = self._in_initializer = self._after_colon = False

    def scan(self) -> Declaration:
        index = self._start
        while index < len(self._tokens):
            index, ended = self._step(index)
            if ended:
                self._found.tokens = self._tokens[self._start : index + 1]
                return self._found
            index += 1
        raise Unsplittable("its last declaration does not end")

    def _step(self, index: int) -> tuple[int, bool]:
        """Returns the last index that it consumed, and whether the declaration ends there."""
        token = self._tokens[index]
        previous = self._tokens[index - 1].text if index > self._start else ""
        naming = not (self._found.is_function or self._in_initializer or self._after_colon)
        if token.text in (")", "]", "}"):
            raise Unsplittable("its brackets do not balance")
        if token.text == "{":
            return self._brace(index, previous)
        if token.text == "(":
            if naming and previous not in _ATTRIBUTES and previous not in self._attribute_macros(index):
                self._parentheses(index)
            return closing(self._tokens, index), False
        if token.text == "<" and not self._found.is_function:
            return closing_angle(self._tokens, index) or index, False
        if token.text == "operator" and naming:
            self._last = [token]
            return self._operator_end(index), False
        if token.kind == "word" and naming and token.text not in _ATTRIBUTES:
            self._is_class |= token.text in _CLASS_KEYS
            if token.text != "final":
                self._last = [*self._last, token] if previous in ("::", "~") else [token]
                spend(len(self._last))
        elif token.text in (";", ",", "=", "[", ":"):
            self._separator(token.text, naming)
        return (closing(self._tokens, index) if token.text == "[" else index), token.text == ";"

    def _attribute_macros(self, index: int) -> set[str]:
        """Before other specifiers, `BOUNDS(256)` is an attribute. Before a body, it is a function's head."""
        after = self._tokens[closing(self._tokens, index) + 1 :][:1]
        return self._macros.with_arguments if after and after[0].kind == "word" else set()

    def _separator(self, text: str, naming: bool) -> None:
        if naming and not (text == "[" and not self._last):
            self._name(self._last[-1:])
        if text == ":":
            self._after_colon = True
        elif text in ("=", ",") and not self._found.is_function:
            self._in_initializer = text == "="

    def _parentheses(self, index: int) -> None:
        inner = self._tokens[index + 1 : closing(self._tokens, index)]
        if inner and inner[0].text in ("*", "&"):  # A pointer to a function or an array.
            self._name([token for token in inner if token.kind == "word"][-1:])
            self._in_initializer = True
        else:
            self._found.names = []
            self._name(self._last[::-1])
            self._found.is_function = self._tokens[self._start].text not in ("typedef", "static_assert")

    def _operator_end(self, index: int) -> int:
        """The last token of a name such as `operator()` or `operator float`."""
        index += 2 if [token.text for token in self._tokens[index + 1 : index + 3]] == ["(", ")"] else 0
        while index + 1 < len(self._tokens) and self._tokens[index + 1].text not in ("(", ";"):
            index += 1
        return index

    def _brace(self, index: int, previous: str) -> tuple[int, bool]:
        end = closing(self._tokens, index)
        if self._found.is_function:
            if self._after_colon and previous not in (")", "}", "..."):  # A member's initialiser.
                return end, False
            self._found.body = index - self._start
            return end, True
        if self._is_class and self._found.body is None and not self._in_initializer:
            self._found.body = index - self._start
            self._name(self._last[-1:])
            if any(token.text == "enum" for token in self._tokens[self._start : index]):
                inner = self._tokens[index:end]
                self._name([name for before, name in pairwise(inner) if before.text in ("{", ",")])
            self._after_colon = False
        elif not self._in_initializer:
            self._name(self._last[-1:])
        return end, False

    def _name(self, tokens: Sequence[Token]) -> None:
        self._found.names += [token for token in tokens if token.kind == "word" and token.text not in _CLASS_KEYS]
        self._last = []


def _classify(found: Declaration, macros: Macros) -> Declaration:
    specifiers = macros.expand(_outside_brackets(found.head))
    is_constant = bool(specifiers & {"constexpr", "consteval"})
    if "__global__" in specifiers:
        if not found.is_function:
            raise Unsplittable("`__global__` is on something that is not a function")
        found.kind = DeclarationKind.KERNEL
    elif found.is_function and not is_constant:
        if "__device__" not in specifiers:
            found.kind = DeclarationKind.HOST
        elif "__host__" not in specifiers:
            found.kind = DeclarationKind.DEVICE_FUNCTION
    elif specifiers & _MEMORY_SPACES and not is_constant:
        found.kind = DeclarationKind.DEVICE_VARIABLE
    elif not (is_constant or specifiers & {"const", "using", "typedef", "namespace", "static_assert", "concept"}):
        is_type = found.body is not None or (specifiers & _CLASS_KEYS and "=" not in specifiers)
        found.kind = DeclarationKind.SHARED if is_type else DeclarationKind.HOST
    return found


def _outside_brackets(tokens: Sequence[Token]) -> Iterator[str]:
    depth = 0
    for token in tokens:
        depth -= token.text in (")", "]", "}")
        if depth == 0:
            yield token.text
        depth += token.text in ("(", "[", "{")
