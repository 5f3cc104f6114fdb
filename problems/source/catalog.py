"""Where problems come from: the built-in ones, files, folders and uploads. Free of torch."""

import difflib
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelloop.errors import ProblemError

from ..formats.gpumode.manifest import MANIFEST
from ..formats.traces.format import DEFINITION
from ..spec import Problem
from ..text import MAX_SOURCE_BYTES, check_size, decode_source
from .candidate_hints import popcorn_header
from .candidates import source_of_folder
from .problem_sets import GPUMODE_PREFIX, find_problem_set
from .recognize import FolderFiles, recognize

BUILTIN_FOLDER = Path(__file__).parents[1] / "builtin"
_GENERIC_STEMS = {"problem", "reference", "ref", "task", "func_forward", "capture"}
_MARKS_OF_A_PROBLEM = ("problem.py", "func_forward.py", MANIFEST, DEFINITION)
_SIBLING_READ = re.compile(r'Path\(__file__\)\.with_name\("([\w.]+)"\)\.read_text\(\)')


@dataclass(frozen=True)
class Starter:
    """A candidate that ships with a built-in problem, as one standalone file."""

    name: str
    source: str
    device: Literal["cpu", "cuda"]


def resolve_problem(name_or_path: str, candidate: str = "") -> Problem:
    """The problem that a command's PROBLEM argument names: a built-in one, a file or a folder.

    In a GPU MODE checkout, the `#!POPCORN leaderboard` line of `candidate` chooses the task.
    """
    path = Path(name_or_path).expanduser()
    try:
        if name_or_path in builtin_names() and not path.is_file():
            return builtin_problem(name_or_path)
        if path.is_dir() and (task := _task_named_by(candidate, path)):
            return _problem_at(task)
        if name_or_path and path.exists():
            return _problem_at(path.resolve())
    except OSError as error:
        raise ProblemError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    raise _unknown(name_or_path, "There is no file, folder or built-in problem")


def read_candidate(path: Path) -> str:
    """The text of the file or folder that a command's CANDIDATE argument names."""
    is_problem = os.path.isdir(path) and any((path / name).is_file() for name in _MARKS_OF_A_PROBLEM)  # noqa: PTH112
    if is_problem or (str(path) in builtin_names() and not path.exists()):
        message = f"{path} is a problem, and not a candidate. Are the arguments swapped? The problem comes first."
        raise ProblemError(message, "swapped_arguments")
    try:
        if path.is_dir():
            return source_of_folder(path)
        with path.open("rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise ProblemError(f"The candidate {path} cannot be read: {error.strerror}.", "no_such_file") from None
    check_size(len(data))
    return decode_source(data)


def problem_from_source(name: str, source: str) -> Problem:
    return recognize(name, {"problem.py": source.encode(errors="replace")})


def problem_from_files(name: str, files: Mapping[str, bytes]) -> Problem:
    """A problem folder that was uploaded, as contents by relative path."""
    return recognize(name, files)


def builtin_names() -> list[str]:
    return sorted(path.parent.name for path in BUILTIN_FOLDER.glob("*/problem.py"))


@functools.cache
def builtin_problem(name: str) -> Problem:
    if name not in builtin_names():
        raise _unknown(name, "There is no built-in problem")
    return recognize(name, FolderFiles(BUILTIN_FOLDER / name), "problem.py")


def in_natural_order(name: str) -> str:
    """A key by which `2_b` comes before `10_a`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name.lower())


def starting_point() -> str:
    """The source of a small problem for a user to edit."""
    return Path(__file__).with_name("starting_point.py.txt").read_text(encoding="utf-8")


def starters(problem: Problem) -> list[Starter]:
    """The starter kernels of the built-in problem with this content."""
    return [
        Starter(path.stem, standalone(path), device)
        for name in builtin_names()
        if builtin_problem(name).digest == problem.digest
        for device in ("cuda", "cpu")
        for path in sorted((BUILTIN_FOLDER / name).glob(f"starter_{device}*.py"))
    ]


def standalone(starter: Path) -> str:
    """A candidate of ours, with the files that it reads beside itself written into it."""

    def literal(read: re.Match[str]) -> str:
        text = starter.with_name(read[1]).read_text(encoding="utf-8")
        return repr(text) if '"""' in text else f'r"""\n{text.rstrip()}\n"""'

    source = _SIBLING_READ.sub(literal, starter.read_text(encoding="utf-8"))
    without_import = re.sub(r"^from pathlib import Path\n\n?", "", source, flags=re.MULTILINE)
    return source if re.search(r"\bPath\b", without_import) else without_import


def _task_named_by(candidate: str, checkout: Path) -> Path | None:
    board = popcorn_header(candidate).get("leaderboard")
    if board is None or not (tasks := find_problem_set(checkout)):
        return None
    by_board = {name.removeprefix(GPUMODE_PREFIX).lower(): path for name, path in tasks.items()}
    if board.lower() not in by_board:
        raise ProblemError(f"The candidate is for the leaderboard {board}, which {checkout} lacks.", "unknown_problem")
    return by_board[board.lower()]


def _problem_at(path: Path) -> Problem:
    blobs = [*map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))]
    if path.is_dir():
        return recognize(path.name, FolderFiles(path, *blobs * (path / DEFINITION).is_file()))
    if path.name == DEFINITION:
        return recognize(path.parent.name, FolderFiles(path.parent, *blobs))
    if path.suffix == ".json" and (root := next((x.parent for x in path.parents if x.name == "definitions"), None)):
        return recognize(path.stem, FolderFiles(root, *blobs), path.relative_to(root).as_posix())
    if path.name == MANIFEST or (path.name == "reference.py" and path.with_name(MANIFEST).is_file()):
        return recognize(path.parent.name, FolderFiles(path.parent))
    name = path.parent.name if path.stem in _GENERIC_STEMS else path.stem
    if path.name == "func_backward.py":
        name = f"{path.parent.name}_backward"
    return recognize(name or path.stem, FolderFiles(path.parent), path.name)


def _unknown(name: str, opening: str) -> ProblemError:
    close = difflib.get_close_matches(name[:100], builtin_names(), n=1)
    hint = f"Did you mean {close[0]}?" if close else "`kernelloop problems list` shows the names."
    return ProblemError(f"{opening} named {name[:200]!r}. {hint}", "unknown_problem")
