"""Problems and their audits, as the service shows them."""

from datetime import datetime

from kernelloop.record import Record

from ...problems.formats.table import FormatName
from ...sandbox.verdict import ProblemReport
from .common import State


class ProblemSummary(Record):
    id: str
    name: str
    version: int | None = None
    """Counts the registrations of this name. Unset for a built-in problem and for one that came with an attempt."""
    digest: str
    format: FormatName
    summary: str = ""
    """The first line of its docstring."""
    created_at: datetime | None = None
    """Unset for a built-in problem that has not been used here."""
    hides_builtin: bool = False
    """Its name was a built-in problem's. That one can still be had by its id."""


class ProblemDetail(ProblemSummary):
    entry: str
    """The file that holds the reference."""
    source: str
    """The text of that file."""
    files: dict[str, str] | None = None
    """Only on request: every file, in base64, by relative path."""


class Audit(Record):
    """A run of a problem's reference on one kind of device."""

    id: str
    state: State
    report: ProblemReport | None = None
