"""Source files as people save, paste and generate them, turned into plain text. Line numbers never move."""

import ast
import itertools
import re
import textwrap
import threading
import warnings

from kernelloop.errors import InvalidCandidate

from .bundles import entry_of, files_in, is_bundle

MAX_SOURCE_BYTES = 2_000_000
MAX_TOKENS = 150_000
"""Of Python code. Its syntax tree takes up to a kilobyte for each, and nothing else runs while it is built."""

_STRING = "|".join(rf"{mark}(?:(?!{mark})[^\\]|\\[\s\S])*+(?:{mark})?" for mark in ('"""', "'''", '"', "'"))
_TOKEN = re.compile(rf"#.*|(?P<formatted>[fF][rR]?|[rR][fF])?(?:{_STRING})|\w+|\S")
_TOKENS_A_FIELD = 30
"""Python 3.11 reads a formatted string again for each of its fields."""
_CODING_LINE = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)([-\w.]+)", re.ASCII)
_FENCE = re.compile(
    r"[ \t]*+(?:`{3,}+|~{3,}+)[\w+#.-]*+(?:[ \t:{][^`]*)?"  # On a line of its own,
    r"|[^`]++```(?:python|py|cuda|cpp|c\+\+)[ \t]*"  # at the end of a sentence,
    r"|</?(?:cuda|code|python)>[ \t]*"  # or as a tag.
)
_ENTRY_POINT = re.compile(
    r"^[ \t]*(?:class ModelNew\b|def custom_kernel\b|def get_inputs\b|PYBIND11_MODULE\b)", re.MULTILINE
)
_ENTRY_FUNCTION = re.compile(r"^def (?:run|kernel|forward|reference|ref_kernel)\b", re.MULTILINE)
"""These are also the names of helpers, so they count only where no block has another entry point."""
_OPENS_AS_CODE = re.compile(r"\s*(?:import |from \S+ import |class |def |#include|#pragma|//|/\*|\"\"\")")
_NATIVE_LINE = re.compile(r"^[ \t]*(?:#[ \t]*include[ \t]*[<\"]|PYBIND11_MODULE\b|__global__\b)", re.MULTILINE)
_PYTHON_LINE = re.compile(r"^(?:import [\w., ]+$|from [\w.]+ import |def \w+\()", re.MULTILINE)
_WARNING_FILTERS = threading.Lock()
_PASTED_SPACES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\ufeff": None})


def decode_source(data: bytes) -> str:
    """The text of a file in any encoding that editors write."""
    import chardet

    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, max_bytes=2**31)
    return data.decode(found["encoding"] or "utf-8", errors="replace")


def check_size(byte_count: int) -> None:
    if byte_count > MAX_SOURCE_BYTES:
        raise InvalidCandidate(f"The candidate is larger than {MAX_SOURCE_BYTES // 10**6} MB.", "too_large")


def clean_candidate(text: str) -> str:
    """The code in a submitted file. Raises `InvalidCandidate` if it is too large, empty or not text."""
    check_size(len(text.encode(errors="replace")))
    source = clean_source(text)
    if is_bundle(source):
        files_in(source)
    if "\0" in source:
        raise InvalidCandidate("The candidate is a binary file. Submit its source code.", "not_text")
    if not source.strip():
        raise InvalidCandidate("The candidate is empty.", "empty")
    return source


def clean_source(text: str) -> str:
    """Text that can be saved as UTF-8 and run: LF line ends, and nothing but the code."""
    text = text.encode(errors="replace").decode().lstrip("\ufeff").rstrip("\0\x1a")
    text = _CODING_LINE.sub(r"\1utf-8", re.sub(r"\r{0,2}\n|\r", "\n", text) if "\r" in text else text)
    if is_bundle(text):
        return text
    # Valid Python is left alone, since a fence or an odd space may be part of a string.
    for repair in (lambda source: source.translate(_PASTED_SPACES), _without_markdown):
        repaired = repair(text)
        if repaired != text and not has_too_many_tokens(text) and parse_python(text) is None:
            text = repaired
    return text


def parse_python(source: str) -> ast.Module | None:
    """The syntax tree, or None if `source` is not valid Python, or has too many tokens."""
    if has_too_many_tokens(source):
        return None
    try:
        with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def has_too_many_tokens(source: str) -> bool:
    """A string or a comment is one. The fields of a formatted string are code."""
    if len(source) * _TOKENS_A_FIELD <= MAX_TOKENS:
        return False
    costs = (_tokens_in_formatted(found[0]) if found["formatted"] else 1 for found in _TOKEN.finditer(source))
    return any(total > MAX_TOKENS for total in itertools.accumulate(costs))


def _tokens_in_formatted(string: str) -> int:
    return len(re.findall(r"\w+|\S", string)) + string.replace("{{", "").count("{") * _TOKENS_A_FIELD


def is_native(source: str) -> bool:
    """Whether this is a bare CUDA or C++ file, as opposed to Python that may hold one in a string."""
    source = entry_of(source)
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
    entries = entries or [block for block in blocks if _ENTRY_FUNCTION.search(block[1])]
    valid = next((block for block in reversed(entries) if parse_python(block[1])), None)
    if valid is None and _OPENS_AS_CODE.match(text) and len(fences) % 2 == 0:
        return text  # The fences are inside a comment.
    first_line, code = valid or max(entries or blocks[1::2], key=lambda block: len(block[1]))
    return "\n" * first_line + code + "\n" if code.strip() else text
