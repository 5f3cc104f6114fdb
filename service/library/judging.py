"""Judging from a script or a test."""

import os
import re
from pathlib import Path
from typing import Any

from kernelloop.errors import KernelloopError

from ...problems.source import catalog
from ...problems.source.candidates import settled_candidate, source_of_folder
from ...problems.text import MAX_SOURCE_BYTES, decode_source
from ...sandbox.options import Options
from ...sandbox.verdict import Verdict, verdict_for
from .connect import open_gateway

FileOrText = str | os.PathLike[str]


def check(problem: FileOrText, candidate: FileOrText, *, server: str | None = None, **options: Any) -> Verdict:
    """Judge a candidate against a problem, as `kernelloop check` does, and record the attempt.

    `problem` is a file, a folder, the name of a built-in or registered problem, or source code. `candidate` is a
    file, a folder or source code. A string of several lines is source code. `options` are fields of `Options`, such
    as `device="cpu"` or `timeout=30`, and `server` is the URL of a server to judge on.

    A fault of the candidate, the problem or the service comes back as the verdict's `status`. Only a wrong call
    raises: `ValueError` for an unknown option, and `OSError` for a candidate file that cannot be read.

        verdict = kernelloop.check("problem.py", "kernel.py", device="cuda")
        assert verdict.status == "correct", verdict.feedback
        print(verdict.speedup["eager"].ratio)
    """
    settings = Options(**options)
    try:
        source = settled_candidate(_candidate_text(candidate))
        with open_gateway(server, device=settings.device) as gateway:
            if isinstance(problem, str) and "\n" in problem:
                found = catalog.problem_from_source("inline", problem)
            else:
                found = gateway.find_problem(os.fspath(problem), source)
            verdict = gateway.judge(found, source, settings).verdict
    except KernelloopError as error:
        return verdict_for(error)
    assert verdict is not None
    return verdict


def _candidate_text(candidate: FileOrText) -> str:
    if isinstance(candidate, str) and not _names_a_file(candidate):
        return candidate
    if Path(candidate).expanduser().is_dir():
        return source_of_folder(Path(candidate).expanduser())
    with Path(candidate).expanduser().open("rb") as file:
        return decode_source(file.read(4 * MAX_SOURCE_BYTES + 8))  # Enough to be too large in any encoding.


def _names_a_file(text: str) -> bool:
    """One line can be code too, such as `ModelNew = Model`."""
    return "\n" not in text and bool(os.path.exists(text) or re.search(r"\.(py|cu|cpp|md|txt)$", text))  # noqa: PTH110
