"""Finds the candidate in a model's reply, among thinking, prose, drafts and examples."""

import ast
import re
import textwrap
from dataclasses import dataclass

from kernelloop.errors import InvalidCandidate

from ...problems.text import clean_candidate, is_native, parse_python

_TAGS = "think|thinking|thought|reasoning"
_THINKING = re.compile(rf"^[ \t]*<({_TAGS})>.*?(?:</\1>|\Z)", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_END_OF_THINKING = re.compile(rf"</(?:{_TAGS})>[ \t]*$", re.MULTILINE | re.IGNORECASE)
_OPENING = re.compile(r"(?:[ \t]*|[^`]*[:.][ \t]*)(`{3,}+|~{3,}+)[ \t]*+(?:[\w+#.-][^`]*+)?")
_LONGEST_OPENING = 300
_MOST_PARSES = 8
"""Of one block, to learn whether a fence in it is inside a string."""
_OPENING_TAG = re.compile(r"[ \t]*<(code|python|cuda)>[ \t]*")


class NoCandidate(Exception):
    """Its message is for the model."""


@dataclass(frozen=True)
class _Block:
    code: str
    closed: bool


def candidate_in(reply: str, entry_point: str, *, cut_off: bool = False) -> str:
    """The last whole block that defines the entry point: earlier ones are drafts, and later ones show its use."""
    answer = _without_thinking(reply)
    blocks = _blocks(answer) or [_Block(_from_first_code_line(answer), closed=False)]
    whole = [block.code for block in blocks if block.closed or not cut_off]
    defines = re.compile(rf"^(?:(?:class|def) {entry_point}\b|{entry_point} *=|PYBIND11_MODULE\b)", re.MULTILINE)
    if places := [place for place, code in enumerate(whole) if defines.search(code)]:
        place = next((place for place in reversed(places) if _is_code(whole[place])), places[-1])
        return _cleaned(_with_needed_parts(whole[place], [code for code in whole[:place] if not defines.search(code)]))
    if cut_off:
        raise NoCandidate("The reply was cut off at its length limit, before the file was whole. Be briefer.")
    if not answer.strip():
        raise NoCandidate("The reply was empty.")
    if code := [code for code in whole if _is_code(code) and re.search(r"^(class|def) ", code, re.MULTILINE)]:
        return _cleaned(max(code, key=len))  # The verdict will say what it lacks.
    raise NoCandidate(f"The reply held no code block that defines `{entry_point}`.")


def idea_in(reply: str, width: int = 160) -> str:
    """The words before the first block, on one line."""
    prose = re.split(r"```|~~~|^(?:import|from) ", _without_thinking(reply), maxsplit=1, flags=re.MULTILINE)[0]
    return textwrap.shorten(prose[:1000], width, placeholder="...")


def _without_thinking(reply: str) -> str:
    """Some servers put the opening tag into the prompt, so that a reply has only the closing one."""
    return _END_OF_THINKING.split(_THINKING.sub("", reply.replace("\r\n", "\n")))[-1]


def _blocks(text: str) -> list[_Block]:
    blocks: list[_Block] = []
    lines = iter(text.split("\n"))
    for line in lines:
        if fence := _OPENING.fullmatch(line.rstrip()[-_LONGEST_OPENING:]):
            closing = fence[1]
        elif tag := _OPENING_TAG.fullmatch(line):
            closing = f"</{tag[1]}>"
        else:
            continue
        body: list[str] = []
        closed, doubles, singles, parses = False, 0, 0, 0
        for inner in lines:
            if inner.strip().startswith(closing):
                parses += (in_string := doubles % 2 == 1 or singles % 2 == 1)
                if closed := not in_string or (parses <= _MOST_PARSES and _parses(body)):
                    break
            body.append(inner)
            doubles, singles = doubles + inner.count('"""'), singles + inner.count("'''")
        if not closed:  # An unclosed string hid the fence. The verdict should be about that string.
            ends = [number for number, inner in enumerate(body) if inner.strip() == closing]
            body, closed = (body[: ends[0]], True) if ends else (body, False)
        blocks.append(_Block(textwrap.dedent("\n".join(body)), closed))
    return blocks


def _parses(lines: list[str]) -> bool:
    return parse_python(textwrap.dedent("\n".join(lines))) is not None


def _from_first_code_line(text: str) -> str:
    start = re.search(r"^(?:import \w|from [\w.]+ import |class \w|def \w|#include)", text, re.MULTILINE)
    return text if start is None or parse_python(text) else text[start.start() :]


def _is_code(text: str) -> bool:
    return parse_python(text) is not None or is_native(text)


def _with_needed_parts(code: str, earlier: list[str]) -> str:
    """A file may be given in pieces. An earlier block is put in front if it defines a name that the rest lacks."""
    if (tree := parse_python(code)) is None:
        return code
    pieces, defined = [code], _defined(tree)
    lacking = _used(tree) - defined
    for piece in reversed(earlier):
        if (tree := parse_python(piece)) and lacking & (own := _defined(tree)):
            pieces.append(piece.rstrip())
            defined |= own
            lacking -= own
            lacking |= _used(tree) - defined
    return "\n\n\n".join(reversed(pieces))


def _used(tree: ast.Module) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _defined(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
                names.add(name)
            case ast.alias(name, other_name):
                names.add(other_name or name.partition(".")[0])
    return names


def _cleaned(code: str) -> str:
    try:
        return clean_candidate(code).strip("\n") + "\n"
    except InvalidCandidate as error:
        raise NoCandidate(str(error)) from None
