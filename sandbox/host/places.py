"""Gives a verdict's errors the names of the candidate's own files."""

import re

from ...problems.bundles import files_in, is_bundle, place_of
from ..verdict import Diagnostic, Verdict

_RUN_AS = re.compile(r"(?<![\w/])(?:candidate|submission)\.py\b")
_BUILD_ERROR = re.compile(r"^line (\d{1,9}):", re.MULTILINE)


def at_own_files(verdict: Verdict, source: str) -> Verdict:
    """Maps a verdict's errors to the candidate's own files.

    A runner names the file that it ran, and a build gives lines of the whole source.
    """
    if not is_bundle(source):
        return verdict.model_copy(
            update={"diagnostics": [x.model_copy(update={"file": None}) for x in verdict.diagnostics]}
        )
    entry = next(iter(files_in(source)))

    def renamed(text: str) -> str:
        return _RUN_AS.sub(lambda _: entry, text)

    def placed(error: Diagnostic) -> Diagnostic:
        file, line = (error.file, error.line) if error.file or not error.line else place_of(source, error.line)
        return Diagnostic(file=file and renamed(file), line=line, message=renamed(error.message))

    feedback = _BUILD_ERROR.sub(lambda found: "{}, line {}:".format(*place_of(source, int(found[1]))), verdict.feedback)
    return verdict.model_copy(
        update={"feedback": renamed(feedback), "diagnostics": [*map(placed, verdict.diagnostics)]}
    )
