"""Rewrites `kernel<<<grid, block>>>(...)` as the plain C++ that nvcc makes of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .effort import Unsplittable, spend
from .tokens import Token, closing, closing_angle

_STATEMENT_WORDS = {"if", "while", "for", "switch", "else", "do", "return"}


@dataclass(frozen=True)
class Edit:
    start: int
    end: int
    text: str


def launch_edits(source: str, tokens: Sequence[Token], kernels: set[str], functions: set[str]) -> Iterator[Edit]:
    """The edits that turn kernel launches into plain C++.

    g++ takes a kernel for an ordinary function, so this also refuses the two misuses that only nvcc would catch.
    """
    for index, token in enumerate(tokens):
        if token.text == "#define":
            yield from launch_edits(source, replacement_of(token), kernels, functions)
        elif token.text in kernels and _is_called(tokens, index):
            raise Unsplittable(f"the kernel {token.text} is called without <<<...>>>")
        elif token.text == "<<<":
            first, name = _callee(tokens, index)
            if name in functions:
                raise Unsplittable(f"{name} is launched, and is not a kernel")
            last = _configuration_end(tokens, index)
            start, end = tokens[first].start, tokens[last + 2].end
            callee, configuration = source[start : token.start], source[token.end : tokens[last].start]
            spend(end - start)
            yield Edit(start, end, f" ::kernelloop::configure<0, 0>({configuration}) ? (void)0 : {callee}")


def replacement_of(define: Token) -> Sequence[Token]:
    parts = define.parts
    has_parameters = len(parts) > 1 and parts[1].text == "(" and parts[1].start == parts[0].end
    return parts[closing(parts, 1) + 1 :] if has_parameters else parts[1:]


def _is_called(tokens: Sequence[Token], index: int) -> bool:
    if index and tokens[index - 1].text in (".", "->", "##"):
        return False
    if index + 1 < len(tokens) and tokens[index + 1].text == "<":
        index = closing_angle(tokens, index + 1) or index
    return index + 1 < len(tokens) and tokens[index + 1].text == "("


def _callee(tokens: Sequence[Token], launch: int) -> tuple[int, str | None]:
    """Where the expression before `<<<` starts, and its last name."""
    index, name = launch - 1, None
    while index >= 0:
        token = tokens[index]
        spend(2)
        if token.text in (">", "]"):
            index = _opening(tokens, index) - 1
        elif token.text == ")":
            index = _opening(tokens, index)
            if not index or tokens[index - 1].kind != "word" or tokens[index - 1].text in _STATEMENT_WORDS:
                return index, None
            name, index = "", index - 1
        elif token.kind in ("word", "literal"):
            name = token.text if name is None else name
            if not index or tokens[index - 1].text not in ("::", "##", ".", "->"):
                return index, name
            before = tokens[index - 2] if index > 1 else None
            if not before or before.text in _STATEMENT_WORDS or (before.kind == "mark" and before.text not in ">]"):
                return index - 1, name
            index -= 2
        else:
            break
    raise Unsplittable("a launch has a form that we do not know")


def _opening(tokens: Sequence[Token], end: int) -> int:
    closer = tokens[end].text
    opener = {">": "<", "]": "[", ")": "("}[closer]
    depth, index = 0, end
    while index >= 0 and tokens[index].text not in (";", "{", "}"):
        spend(2)
        if closer == ">" and tokens[index].text == ")":
            index = _opening(tokens, index)
        depth += (tokens[index].text == closer) - (tokens[index].text == opener)
        if depth == 0:
            return index
        index -= 1
    raise Unsplittable("a launch has a form that we do not know")


def _configuration_end(tokens: Sequence[Token], launch: int) -> int:
    """The index of the first mark of `>>>`."""
    index = launch + 1
    while index + 3 < len(tokens) and tokens[index].text not in (";", ")", "}"):
        spend(4)
        if [token.text for token in tokens[index : index + 4]] == [">", ">", ">", "("]:
            return index
        index = (closing(tokens, index) if tokens[index].text in ("(", "[", "{") else index) + 1
    raise Unsplittable("a launch has a form that we do not know")
