"""Writes a source's own headers into it, so that it can be split like a single file."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from .effort import Unsplittable
from .tokens import included_path, tokenize

_INCLUDE = re.compile(r'[ \t]*#[ \t]*include[ \t]*([<"])([^>"]+)[>"][ \t]*(?://.*)?')
_DIRECTIVE = re.compile(r"[ \t]*#[ \t]*(\w+)[ \t]*(\w*)")
_MOST_LINES, _DEEPEST = 50_000, 20


@dataclass
class FlatSource:
    lines: list[str] = field(default_factory=list)
    origins: list[tuple[str, int]] = field(default_factory=list)
    """The file and number of each line."""

    def relocated(self, log: str, name: str) -> str:
        """A compiler's output, with its places in the files that they came from."""

        def place(found: re.Match[str]) -> str:
            number = int(found["gcc"] or found["nvcc"] or found["within"])
            file, line = self.origins[min(max(number, 1), len(self.origins)) - 1]
            return (
                f"{file}:{line}"
                if found["gcc"]
                else f"{file}({line})"
                if found["nvcc"]
                else f"at line {line} of {file}"
            )

        file = re.escape(name)
        return re.sub(
            rf"(?<![\w/.]){file}(?::(?P<gcc>\d+)|\((?P<nvcc>\d+)\))|at line (?P<within>\d+)(?: of {file})? *$",
            place,
            log,
            flags=re.MULTILINE,
        )


def flattened(name: str, files: Mapping[str, str], include_paths: Sequence[str]) -> FlatSource:
    """The source with its own headers written in.

    Raises `Unsplittable` where only a preprocessor could tell what is included.
    """
    flat, seen_once = FlatSource(), set[str]()

    def add(path: str, depth: int) -> None:
        lines = files[path].split("\n")
        guard = _guard_lines(lines, files) if depth else set[int]()
        seen_once.update([path] if guard else [])
        conditions = 0
        for at, line in enumerate(lines):
            line = "" if at in guard else line
            directive, included = _DIRECTIVE.match(line), _INCLUDE.fullmatch(line)
            conditions += directive[1].startswith("if") - (directive[1] == "endif") if directive else 0
            beside = [posixpath.dirname(path)] if included and included[1] == '"' else []
            places = (posixpath.normpath(f"{x or '.'}/{included[2]}") for x in (*beside, *include_paths) if included)
            if (header := next((each for each in places if each in files), None)) is None:
                flat.lines.append(line)
                flat.origins.append((path, at + 1))
            elif conditions or depth > _DEEPEST or len(flat.lines) > _MOST_LINES or not _is_code(lines, at):
                raise Unsplittable("it includes a header of its own under a condition, or too many")
            elif header not in seen_once:
                add(header, depth + 1)

    add(name, 0)
    return flat


def _is_code(lines: list[str], at: int) -> bool:
    """Whether this place is code, and not part of a comment or a string."""
    tokens = tokenize("\n".join(lines[: at + 1]))
    wanted = _INCLUDE.fullmatch(lines[at])
    return bool(tokens and wanted) and included_path(tokens[-1]) == (wanted and wanted[2])


def _guard_lines(lines: list[str], files: Mapping[str, str]) -> set[int]:
    """The lines of `#pragma once`, and of an include guard around everything whose macro has no other use."""
    directives = {at: found for at, line in enumerate(lines) if (found := _DIRECTIVE.match(line))}
    once = {at for at, found in directives.items() if found.groups() == ("pragma", "once")}
    rest = [at for at in directives if at not in once]
    if len(rest) < 3 or directives[rest[0]][1] != "ifndef":
        return once
    macro, outside = directives[rest[0]][2], "\n".join(lines[: rest[0]] + lines[rest[-1] + 1 :])
    depths = accumulate(directives[at][1].startswith("if") - (directives[at][1] == "endif") for at in rest)
    levels = list(zip(depths, rest, strict=True))
    is_whole = all(depth > 0 and not (depth == 1 and directives[at][1].startswith("el")) for depth, at in levels[:-1])
    is_guard = directives[rest[1]].groups() == ("define", macro) and levels[-1][0] == 0 and is_whole
    uses = sum(len(re.findall(rf"\b{macro}\b", re.sub(r"//.*|/\*.*", "", text))) for text in files.values())
    is_bare = all(token.text == "#pragma" for token in tokenize(outside))
    return once | {rest[0], rest[1], rest[-1]} if is_guard and is_bare and uses == 2 else once
