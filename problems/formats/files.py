"""The files in which a problem is looked for. They are read only as far as a format asks."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kernelloop.errors import ProblemError

from ..blobs import FileSet
from ..text import (
    MAX_SOURCE_BYTES,
    MAX_TOKENS,
    clean_source,
    decode_source,
    has_too_many_tokens,
    is_native,
    parse_python,
)
from .imports import global_names, needed_files

_USUAL_ENTRIES = ("problem.py", "func_forward.py", "func_backward.py", "reference.py")
DEFINES_INPUTS = re.compile(r"^def get_inputs\b", re.MULTILINE)
DEFINES_WORKLOAD = re.compile(r"\A(?=.*\bget_model\b).*^def run\b", re.MULTILINE | re.DOTALL)
_SWAPPED = "looks like a candidate, not a problem. Are the arguments swapped? The problem comes first."


@dataclass
class ProblemFiles:
    name: str
    files: Mapping[str, bytes]
    chosen: str | None = None
    """The file that the user named, where they did not name a folder."""

    @cached_property
    def entry(self) -> str:
        """The Python file that holds the reference."""
        if entry := self.chosen or next((entry for entry in _USUAL_ENTRIES if entry in self.files), None):
            return entry
        scripts = sorted(path for path in self.files if path.endswith(".py") and "/" not in path)
        texts = {path: clean_source(decode_source(self.files[path])) for path in scripts}
        found = [path for path in scripts if DEFINES_INPUTS.search(texts[path])]
        found = found or [path for path in scripts if DEFINES_WORKLOAD.search(texts[path])]
        if len(found) == 1 or len(scripts) == 1:
            return (found or scripts)[0]
        if found:
            raise ProblemError(f"{self.name} holds {len(found)} problems. Name one file, such as {found[0]}.")
        raise ProblemError(
            f"{self.name} holds no problem: there is no problem.py, func_forward.py, task.yml or file with "
            "get_inputs(), and no workload with get_model() and run(model). "
            "For a whole checkout, use `kernelloop problems import`."
        )

    @cached_property
    def source(self) -> str:
        return python_source(self.entry, self.files[self.entry])

    @cached_property
    def tree(self) -> ast.Module:
        return syntax_tree(self.entry, self.source)

    @cached_property
    def names(self) -> set[str]:
        """What the entry defines."""
        return set(global_names(self.tree))

    def with_imports(self, entry_name: str) -> FileSet:
        """The entry, under this name, and the files that it needs."""
        return needed_files(self.entry, self.source, self.files) | {entry_name: self.source.encode()}

    def require(self, *required: str) -> None:
        missing = [name for name in required if name not in self.names]
        if not missing or "*" in self.names:
            return
        if self.names & {"ModelNew", "custom_kernel"}:
            raise ProblemError(f"{self.entry} {_SWAPPED}", "swapped_arguments")
        if "generate_input" in self.names:
            raise ProblemError(f"{self.entry} is part of a GPU MODE task. Give the folder that holds its task.yml.")
        raise ProblemError(
            f"{self.entry} does not define {' or '.join(missing)}. A problem defines the class Model, "
            "get_init_inputs() for its constructor and get_inputs() for its forward().",
            "missing_function",
        )


def python_source(path: str, data: bytes) -> str:
    if len(data) > MAX_SOURCE_BYTES:
        raise ProblemError(f"{path} is larger than {MAX_SOURCE_BYTES // 10**6} MB.", "too_large")
    source = clean_source(decode_source(data))
    if not source.strip() or "\0" in source:
        raise ProblemError(f"{path} is {'not a text file' if source.strip() else 'empty'}.")
    return source


def syntax_tree(path: str, source: str) -> ast.Module:
    if tree := parse_python(source):
        return tree
    if is_native(source):
        raise ProblemError(f"{path} is CUDA or C++, so it {_SWAPPED}", "swapped_arguments")
    if has_too_many_tokens(source):
        message = (
            f"{path} has more than {MAX_TOKENS:,} tokens of code. Put its data in a file beside it, and load that."
        )
        raise ProblemError(message, "too_large")
    try:
        return ast.parse(source)
    except SyntaxError as error:
        raise ProblemError(f"{path}, line {error.lineno}: {error.msg}", "syntax_error") from None
    except (RecursionError, MemoryError):
        raise ProblemError(f"{path} is nested too deeply for Python to read.", "syntax_error") from None
