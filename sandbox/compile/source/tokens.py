"""A lexer for C++ and CUDA that keeps positions, and leaves each preprocessor directive as one token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .effort import Unsplittable, spend

_COMMENT = r"//(?:\\\n|[^\n])*+|/\*.*?(?:\*/|\Z)"
_STRING = r"""(?:u8|[uUL])?(?:R"(?P<fence>[^()\s\\]{0,16})\(.*?(?:\)(?P=fence)"|\Z)|"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?)"""  # noqa: E501
_TOKEN = re.compile(
    rf"(?P<newline>\n)|(?P<space>[ \t\r\f\v]+|\\\n|{_COMMENT})|(?P<literal>{_STRING}|\.?\d(?:[eEpP][+-]|'\w|[\w.])*+)"
    r"|(?P<word>[^\W\d]\w*)|(?P<mark><<<|::|->|\#\#|\.\.\.|<<=?|[=!<]=|.)",
    re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True, slots=True)
class Token:
    kind: Literal["word", "literal", "mark", "directive"]
    text: str
    """For a directive, its name, such as `#include`."""
    start: int
    end: int
    parts: tuple["Token", ...] = ()
    """What follows a directive's name."""


def tokenize(source: str) -> list[Token]:
    tokens: list[Token] = []
    directive: list[Token] | None = None
    line_start = True
    for found in _TOKEN.finditer(source + "\n\n"):
        kind = found.lastgroup
        if kind == "newline":
            if directive:
                name = directive[1].text if len(directive) > 1 else ""
                tokens.append(Token("directive", f"#{name}", directive[0].start, directive[-1].end, (*directive[2:],)))
            directive, line_start = None, True
        elif kind != "space":
            token = Token(kind, found[0], found.start(), min(found.end(), len(source)))  # pyright: ignore[reportArgumentType]
            if line_start and token.text == "#":
                directive = []
            (tokens if directive is None else directive).append(token)
            line_start = False
    return tokens


def flatten(tokens: Iterable[Token]) -> Iterator[Token]:
    """Also the tokens inside directives, other than the path of an include."""
    for token in tokens:
        yield token
        if token.text != "#include":
            yield from token.parts


def words_of(tokens: Iterable[Token]) -> set[str]:
    spend(len(flat := list(flatten(tokens))))
    return {token.text for token in flat if token.kind == "word"}


def included_path(token: Token) -> str | None:
    """None if it is not an include, or one by way of a macro."""
    text = "".join(part.text for part in token.parts) if token.text == "#include" else ""
    found = re.match(r'<([^>]+)>|"([^"]+)"', text)
    return found and (found[1] or found[2])


def closing(tokens: Sequence[Token], opening: int) -> int:
    """The index of the bracket that closes this one."""
    expected = []
    for index in range(opening, len(tokens)):
        text = tokens[index].text
        if text in _CLOSERS:
            expected.append(_CLOSERS[text])
        elif text in (")", "]", "}"):
            if text != expected.pop():
                break
            if not expected:
                spend(index - opening)
                return index
    raise Unsplittable("its brackets do not balance")


def closing_angle(tokens: Sequence[Token], opening: int) -> int | None:
    """The index of the `>` that ends a template's arguments. None if this `<` is a comparison."""
    depth, index = 0, opening
    while index < min(len(tokens), opening + 2000):
        text = tokens[index].text
        spend(2)
        if text in ("(", "["):
            index = closing(tokens, index)
        elif text in (";", "{", "}", ")", "]"):
            return None
        depth += (text == "<") - (text == ">")
        if depth == 0:
            return index
        index += 1
    return None
