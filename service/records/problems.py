"""Problems and their audits, as the service shows them."""

from datetime import datetime
from typing import Annotated, NoReturn, Self

from pydantic import StringConstraints

from kernelloop.errors import Refused
from kernelloop.record import Record

from ...problems.blobs import Blob
from ...problems.formats.table import FormatName
from ...sandbox.verdict import ProblemReport
from .common import State

SHA256 = r"^[0-9a-f]{64}$"
Sha256 = Annotated[str, StringConstraints(pattern=SHA256)]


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
    data_bytes: int = 0
    """The size of its files that are not source, such as weights."""


class StoredBlob(Record):
    """A data file, at `/v1/blobs/DIGEST`."""

    digest: str
    size: int

    @classmethod
    def of(cls, blob: Blob) -> Self:
        return cls(digest=blob.digest, size=blob.size)


class ProblemDetail(ProblemSummary):
    entry: str
    """The file that holds the reference."""
    source: str
    """The text of that file."""
    blobs: dict[str, StoredBlob] = {}
    """Its data files, by relative path."""
    may_use: bool = True
    """Whether your token may read those, and have code run on them."""
    files: dict[str, str] | None = None
    """Only on request: every file, or every source file, in base64, by relative path."""


class Deleted(Record):
    problems: int
    """Versions, and the targets that studies recorded."""
    attempts: int
    runs: int
    studies: int
    freed_bytes: int = 0
    """Of data files that nothing else refers to. A dry run leaves it at 0."""

    def __str__(self) -> str:
        counts = [(self.problems, "problem", "problems"), (self.studies, "study", "studies")]
        counts += [(self.runs, "run", "runs"), (self.attempts, "attempt", "attempts")]
        return ", ".join(f"{count:,} {one if count == 1 else many}" for count, one, many in counts if count)


class Audit(Record):
    """A run of a problem's reference on one kind of device."""

    id: str
    state: State
    report: ProblemReport | None = None


def refuse_data(name: str) -> NoReturn:
    """Code that runs on a problem can print its weights, so running any takes the same right as reading them."""
    raise Refused(
        f"The data of {name} belongs to another token. Only its owner and admins can read it, or run code on it. "
        "Its owner can share it with `kernelloop problems import --share`.",
        "private_data",
        403,
    )
