"""Source code as pages show it: highlighted lines, and the difference between two files. All of it stays plain text."""

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pygments.lexers.c_cpp import CppLexer
from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String
from rapidfuzz.distance import Indel

from ...problems.text import is_native
from ...sandbox.verdict import Diagnostic

MOST_LINES = 10_000
_LEXING_SECONDS = 0.5
"""What is not highlighted by then is shown plain."""
_STYLES = {
    Comment.Preproc: "keyword",
    Comment.PreprocFile: "string",
    Comment: "comment",
    Keyword: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "name",
    Name.Class: "name",
    Name.Decorator: "name",
}
_LONG_STRING = re.compile(r"""("{3}|'{3})(.*?)\1""", re.DOTALL)
_LOOKS_LIKE_CPP = re.compile(r"__global__|__device__|#include|torch::|at::")
_CUDA_WORD = re.compile(r"__(global|device|host|shared|constant|restrict|forceinline|launch_bounds)__")


class Piece(NamedTuple):
    style: str
    text: str


CodeLine = list[Piece]


class DiffLine(NamedTuple):
    change: Literal["same", "removed", "added"]
    old: int | None
    new: int | None
    pieces: CodeLine


@dataclass(frozen=True)
class Listing:
    lines: list[CodeLine]
    left_out: int


def highlight(source: str) -> Listing:
    """Only a newline ends a line, so that the numbers are the compiler's."""
    texts = source.removesuffix("\n").split("\n")
    shown = "\n".join(texts[:MOST_LINES])
    lines: list[CodeLine] = [[]]
    for piece in _pieces(shown):
        for index, text in enumerate(piece.text.split("\n")):
            if index:
                lines.append([])
            if text:
                lines[-1].append(Piece(piece.style, text))
    return Listing(lines, len(texts) - len(lines))


def difference(old: Listing, new: Listing) -> list[list[DiffLine]]:
    """Each changed stretch, with three lines around it."""
    before, after = (["".join(piece.text for piece in line) for line in each.lines] for each in (old, new))
    lines: list[DiffLine] = []
    for kind, old_start, old_end, new_start, new_end in Indel.opcodes(before, after).as_list():
        olds, news = range(old_start, old_end), range(new_start, new_end)
        if kind == "equal":
            lines += [DiffLine("same", i + 1, j + 1, new.lines[j]) for i, j in zip(olds, news, strict=True)]
        else:
            lines += [DiffLine("removed", i + 1, None, old.lines[i]) for i in olds]
            lines += [DiffLine("added", None, j + 1, new.lines[j]) for j in news]
    stretches = itertools.groupby(lines, lambda line: line.change == "same")
    lines = [line for _, stretch in stretches for line in sorted(stretch, key=lambda line: line.change == "added")]
    changed = (place for place, line in enumerate(lines) if line.change != "same")
    near = {place + offset for place in changed for offset in range(-3, 4)}
    runs = itertools.groupby(enumerate(lines), lambda numbered: numbered[0] in near)
    return [[line for _, line in run] for is_near, run in runs if is_near]


def _pieces(source: str) -> Iterator[Piece]:
    deadline, done = time.monotonic() + _LEXING_SECONDS, 0
    for piece in _cpp(source) if is_native(source) else _python_with_cpp(source):
        yield piece
        done += len(piece.text)
        if time.monotonic() > deadline:
            break
    yield Piece("", source[done:])


def _python_with_cpp(source: str) -> Iterator[Piece]:
    """A candidate's kernel is in a string, and is the part most worth reading."""
    start = 0
    for string in _LONG_STRING.finditer(source):
        if _LOOKS_LIKE_CPP.search(string[2]):
            yield from _styled(PythonLexer().get_tokens_unprocessed(source[start : string.start()]))
            yield Piece("string", string[1])
            yield from _cpp(string[2])
            yield Piece("string", string[1])
            start = string.end()
    yield from _styled(PythonLexer().get_tokens_unprocessed(source[start:]))


def _cpp(source: str) -> Iterator[Piece]:
    # The lexer's root state looks for whole function heads, which can take quadratic time.
    for piece in _styled(CppLexer().get_tokens_unprocessed(source, stack=("statement",))):
        yield Piece("keyword", piece.text) if _CUDA_WORD.fullmatch(piece.text) else piece


def _styled(tokens: Iterator[tuple[int, Any, str]]) -> Iterator[Piece]:
    for _, token, text in tokens:
        yield Piece(next((style for family, style in _STYLES.items() if token in family), ""), text)


def errors_by_line(message: str, file: str) -> dict[int, list[Diagnostic]]:
    """Where a message about a problem points into this file. Of a traceback, the innermost frame."""
    lines = re.findall(rf"\b{re.escape(file)}(?::|, line )(\d{{1,7}})\b", message)
    return {int(line): [Diagnostic(line=int(line), message=message.strip().split("\n")[-1])] for line in lines[-1:]}
