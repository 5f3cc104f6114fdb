"""Makes a problem, a workload or a candidate of files that a person has picked. Free of torch."""

import re
from contextlib import suppress

from kernelloop.errors import InvalidCandidate, ProblemError

from ..blobs import Blob, FileSet, check_source_sizes, is_source
from ..formats.files import DEFINES_INPUTS, DEFINES_WORKLOAD, ProblemFiles
from ..formats.gpumode.manifest import MANIFEST
from ..formats.traces.format import DEFINITION
from ..spec import Problem
from ..text import MAX_SOURCE_BYTES, check_size, clean_source, decode_source
from .archives import without_top_folder
from .candidates import source_of_files
from .recognize import recognize

_OF_A_PROBLEM = {"problem.py", "func_forward.py", "func_backward.py", MANIFEST, DEFINITION}
_BUILT = re.compile(r"(^|/)(build|venv)/")


def problem_of_upload(name: str, files: FileSet, entry: str | None = None) -> Problem:
    """Makes a problem or workload of uploaded files.

    A workload keeps every file, since it may open some that its source does not name.
    """
    check_source_sizes(files)
    problem = recognize(name, files, None if MANIFEST in files or DEFINITION in files else entry)
    if problem.format != "workload":
        return problem
    if clash := next((x for path in files for x in _folders_of(path) if x in files), None):
        raise ProblemError(f"{clash} is the name of both a file and a folder.")
    return Problem(name=name, format=problem.format, entry=problem.entry, files=files | problem.files)


def holds_problem(files: FileSet) -> bool:
    """Whether they are a problem or workload by themselves, and not only helpers and data."""
    scripts = (path for path in files if path.endswith(".py") and "/" not in path)
    return bool(_OF_A_PROBLEM & files.keys()) or any(_defines_problem(files, path) for path in scripts)


def entry_among(files: FileSet) -> str | None:
    """The file whose text is the reference or the workload, if that is clear. A lone one may have any name."""
    if len(files) == 1 and _defines_problem(files, only := next(iter(files))):
        return only
    with suppress(ProblemError):
        check_source_sizes(files)
        if DEFINITION not in files and _is_small(files, entry := ProblemFiles("", files).entry):
            return entry
    return None


def candidate_of_upload(files: FileSet) -> str:
    """Of several files, those that are not text are left out, and so are folders of builds."""
    files = without_top_folder(files)
    paths = [x for x in files if not _BUILT.search(x) and (_is_small(files, x) or is_source(x, files.content(x)))]
    paths = [*files] if len(files) == 1 else paths
    check_size(sum(Blob.of(files.content(path)).size for path in paths))
    texts = {path: text for path in paths if "\0" not in (text := decode_source(files[path])).rstrip("\0")}
    if not texts:
        raise InvalidCandidate("None of the files is source code.", "not_text")
    return source_of_files(texts)


def _defines_problem(files: FileSet, path: str) -> bool:
    text = clean_source(decode_source(files[path])) if _is_small(files, path) else ""
    return bool(DEFINES_INPUTS.search(text) or DEFINES_WORKLOAD.search(text))


def _is_small(files: FileSet, path: str) -> bool:
    return Blob.of(files.content(path)).size <= MAX_SOURCE_BYTES


def _folders_of(path: str) -> list[str]:
    return [path[:at] for at, mark in enumerate(path) if mark == "/"]
