"""A candidate of several files, as one text. Each file follows a line that names it, and the first is the one to run.

So it is stored, sent, compared and edited like any other candidate. Free of torch.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from kernelloop.errors import InvalidCandidate

MARK = "#: file "
MOST_FILES = 500
_HEADING = re.compile(rf"^{MARK}(.*)\n?", re.MULTILINE)
_PLAIN_PATH = re.compile(r"(?:[\w+][\w.+ -]{0,99}/){0,8}[\w+][\w.+ -]{0,99}")


class FilePlace(NamedTuple):
    file: str
    line: int


def is_bundle(source: str) -> bool:
    return source.startswith(MARK)


def bundle(files: Mapping[str, str]) -> str:
    if marked := next((name for name, text in files.items() if _HEADING.search(text) or "\n" in name), None):
        raise InvalidCandidate(f"{marked!r} has a line that begins with {MARK!r}, which parts files.", "bad_files")
    return "".join(f"{MARK}{name}\n{text.removesuffix(chr(10))}\n" for name, text in files.items())


def files_in(source: str) -> dict[str, str]:
    """The files of a bundle. Raises `InvalidCandidate` unless every name is that of a file inside one folder."""
    _, *pieces = _HEADING.split(source)
    names = [name.strip() for name in pieces[::2]]
    if len(names) > MOST_FILES:
        raise InvalidCandidate(f"A candidate may have {MOST_FILES} files.", "too_large")
    folders = {name[:at] for name in names for at, mark in enumerate(name) if mark == "/"}
    for name in names:
        if not _PLAIN_PATH.fullmatch(name) or name in folders or names.count(name) > 1:
            raise InvalidCandidate(f"{name[:200]!r} must be a plain relative path, of one file only.", "bad_files")
    return dict(zip(names, pieces[1::2], strict=True))


def entry_of(source: str) -> str:
    """The text that is run."""
    return _HEADING.split(source, maxsplit=2)[2] if is_bundle(source) else source


def first_lines(source: str) -> dict[str, int]:
    """For each file, the number of the bundle's line before its first."""
    return {text[len(MARK) :].strip(): at for at, text in enumerate(source.split("\n"), 1) if text.startswith(MARK)}


def place_of(source: str, line: int) -> FilePlace:
    """The file and line that a line of the bundle belongs to."""
    start, name = max((start, name) for name, start in first_lines(source).items() if start <= max(line, 1))
    return FilePlace(name, line - start)
