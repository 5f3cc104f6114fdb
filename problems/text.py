"""Source files as people save, paste and generate them, turned into plain text. Line numbers never move."""

import ast
import codecs
import itertools
import re
import textwrap
import threading
import warnings

from kernelloop.errors import InvalidCandidate

MAX_SOURCE_BYTES = 2_000_000

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = [
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
_CODING_LINE = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)", re.ASCII)
_FENCE = re.compile(
    r"[ \t]*+(?:`{3,}+|~{3,}+)[\w+#.-]*+(?:[ \t:{][^`]*)?"  # On a line of its own,
    r"|[^`]++```(?:python|py|cuda|cpp|c\+\+)[ \t]*"  # at the end of a sentence,
    r"|</?(?:cuda|code|python)>[ \t]*"  # or as a tag.
)
_ENTRY_POINT = re.compile(
    r"^[ \t]*(?:class ModelNew\b|def custom_kernel\b|def get_inputs\b|PYBIND11_MODULE\b)", re.MULTILINE
)
_OPENS_AS_CODE = re.compile(r"\s*(?:import |from \S+ import |class |def |#include|#pragma|//|/\*|\"\"\")")
_NATIVE_LINE = re.compile(r"^[ \t]*(?:#[ \t]*include[ \t]*[<\"]|PYBIND11_MODULE\b|__global__\b)", re.MULTILINE)
_PYTHON_LINE = re.compile(r"^(?:import [\w., ]+$|from [\w.]+ import |def \w+\()", re.MULTILINE)
_WARNING_FILTERS = threading.Lock()
_PASTED_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})


def decode_source(data: bytes) -> str:
    """The text of a file in any encoding that editors write."""
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding, errors="replace")
    head = data[:400]
    if head.count(0) * 3 > len(head):
        return data.decode("utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        declared = _CODING_LINE.match(head.decode("latin-1"))
    try:
        return data.decode(declared[2] if declared else "cp1252", errors="replace")
    except (LookupError, UnicodeError):
        return data.decode("cp1252", errors="replace")


def check_size(byte_count: int) -> None:
    if byte_count > MAX_SOURCE_BYTES:
        raise InvalidCandidate(f"The candidate is larger than {MAX_SOURCE_BYTES // 10**6} MB.", "too_large")


def clean_candidate(text: str) -> str:
    """The code in a submitted file. Raises `InvalidCandidate` if it is too large, empty or not text."""
    check_size(len(text.encode(errors="replace")))
    source = clean_source(text)
    if "\0" in source:
        raise InvalidCandidate("The candidate is a binary file. Submit its source code.", "not_text")
    if not source.strip():
        raise InvalidCandidate("The candidate is empty.", "empty")
    return source


def clean_source(text: str) -> str:
    """Text that can be saved as UTF-8 and run: LF line ends, and nothing but the code."""
    text = text.encode(errors="replace").decode().lstrip("\ufeff").rstrip("\0\x1a")
    text = _CODING_LINE.sub(r"\1utf-8", re.sub(r"\r{0,2}\n|\r", "\n", text) if "\r" in text else text)
    # Valid Python is left alone, since a fence or an odd space may be part of a string.
    for repair in (lambda source: source.translate(_PASTED_SPACES), _without_markdown):
        repaired = repair(text)
        if repaired != text and parse_python(text) is None:
            text = repaired
    return text


def parse_python(source: str) -> ast.Module | None:
    """The syntax tree, or None if `source` is not valid Python."""
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def is_native(source: str) -> bool:
    """Whether this is a bare CUDA or C++ file, as opposed to Python that may hold one in a string."""
    native, python = _NATIVE_LINE.search(source), _PYTHON_LINE.search(source)
    if native is None or (python is not None and python.start() < native.start()):
        return False
    return parse_python(source) is None


def _without_markdown(text: str) -> str:
    """The block that defines the entry point. Of several, the last that parses: earlier ones are drafts."""
    lines = text.split("\n")
    fences = [number for number, line in enumerate(lines) if _FENCE.fullmatch(line)]
    if not fences:
        return text
    blocks = [
        (start + 1, textwrap.dedent("\n".join(lines[start + 1 : end])))
        for start, end in itertools.pairwise([-1, *fences, len(lines)])
    ]
    entries = [block for block in blocks if _ENTRY_POINT.search(block[1])]
    valid = next((block for block in reversed(entries) if parse_python(block[1])), None)
    if valid is None and _OPENS_AS_CODE.match(text) and len(fences) % 2 == 0:
        return text  # The fences are inside a comment.
    first_line, code = valid or max(entries or blocks[1::2], key=lambda block: len(block[1]))
    return "\n" * first_line + code + "\n" if code.strip() else text
