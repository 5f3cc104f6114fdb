"""What requests carry, and a download. No field names a path on the server, an address or a command."""

import base64
import functools
from typing import Annotated, Self

from fastapi import Response
from pydantic import Field, ValidationError, model_validator

from kernelloop.errors import InvalidCandidate, ProblemError
from kernelloop.record import Line, Request

from ...agent.settings import RunSettings
from ...optimizer.packaging.package import zipped
from ...optimizer.records import StudySettings
from ...problems.blobs import FileSet, check_source_sizes
from ...problems.formats.table import FormatName
from ...problems.source import catalog
from ...problems.source.candidates import source_of_files
from ...problems.spec import Problem
from ...sandbox.options import Options
from ..app.direct import DirectGateway
from ..records.attempts import MAX_BATCH, Details, Submission
from ..records.problems import Sha256

DeviceName = Annotated[str, Options.model_fields["device"].metadata[0]]
# A trainer sends the same few problems with every attempt.
_recent_problem = functools.lru_cache(256)(catalog.problem_from_source)


class InlineProblem(Request):
    """A problem, as one `source` or as a folder of `files`."""

    name: Line = "inline"
    source: str | None = None
    files: dict[Line, str] | None = Field(default=None, max_length=10_000)
    """Contents in base64, by path within the folder."""
    blobs: dict[Line, Sha256] = Field(default_factory=dict, max_length=10_000)
    """Further files of the folder, as the SHA-256 under which each was sent to `PUT /v1/blobs`."""
    format: FormatName | None = None
    """Unset, the format is recognised from the content. Set, the files are taken exactly as they are."""
    entry: Line = "problem.py"
    """With `format`: the file that holds the reference."""

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if (self.source is None) == (self.files is None):
            raise ValueError("give either source or files")
        if self.blobs and (self.files is None or self.blobs.keys() & self.files.keys()):
            raise ValueError("blobs go with files, under other paths")
        return self

    def problem(self, gateway: DirectGateway) -> Problem:
        if self.source is not None:
            is_small = len(self.source) < 100_000
            return (_recent_problem if is_small else catalog.problem_from_source)(self.name, self.source)
        files = FileSet({path: _decode(path, content) for path, content in (self.files or {}).items()})
        check_source_sizes(stored := FileSet({path: gateway.blobs.get(x) for path, x in self.blobs.items()}))
        files |= stored
        if self.format is None:
            return catalog.problem_from_files(self.name, files)
        try:
            return Problem(name=self.name, format=self.format, entry=self.entry, files=files)
        except ValidationError as error:
            raise ProblemError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


class NamedProblem(InlineProblem):
    name: Line  # pyright: ignore[reportGeneralTypeIssues]


class ForProblem(Request):
    problem: Line | InlineProblem
    """An id, a name, `name@version`, or the problem itself. Equal problems are stored once."""
    device: DeviceName | None = None
    """Short for `options.device`."""

    def problem_id(self, gateway: DirectGateway) -> str:
        return gateway.problem_id(self.problem if isinstance(self.problem, str) else self.problem.problem(gateway))

    def on_device(self, options: Options) -> Options:
        return options.model_copy(update={"device": self.device}) if self.device else options


class AttemptRequest(Details, ForProblem):
    source: str | dict[Line, str]
    """The candidate: 2 MB at most. One of several files is their texts by path."""
    options: Options = Options()

    def submission(self, gateway: DirectGateway) -> Submission:
        details = {name: getattr(self, name) for name in Details.model_fields}
        options = self.on_device(self.options)
        return Submission(problem=self.problem_id(gateway), source=self._text(), options=options, **details)

    def _text(self) -> str:
        try:
            return self.source if isinstance(self.source, str) else source_of_files(self.source)
        except InvalidCandidate as error:
            raise ProblemError(str(error), error.code) from None


class BatchRequest(Request):
    attempts: list[AttemptRequest] = Field(min_length=1, max_length=MAX_BATCH)


class AuditRequest(ForProblem):
    options: Options = Options()
    hardware: Line | None = None


class RunRequest(RunSettings, ForProblem):
    hardware: Line | None = None
    """Run only on a device whose model has this in its name."""
    hosted: bool = True
    """False only records the run: the caller drives the loop, with a key of its own, as `optimize --server` does."""

    def settings(self) -> RunSettings:
        fields = {name: getattr(self, name) for name in RunSettings.model_fields}
        return RunSettings.model_validate(fields | {"options": self.on_device(self.options)})


class StudyRequest(StudySettings):
    workload: Line | InlineProblem
    """An id, a name, or the workload itself."""
    hosted: bool = True
    """False only records the study: the caller carries it out."""


class ReopenRequest(Request):
    settings: RunSettings | None = None
    """Unset, the run keeps its own."""


def _decode(path: str, content: str) -> bytes:
    try:
        return base64.b64decode(content, validate=True)
    except ValueError:
        raise ProblemError(f"The content of {path} is not base64.", "bad_file") from None


def zip_download(files: dict[str, bytes], folder: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{folder}.zip"'}
    return Response(zipped(files, folder), media_type="application/zip", headers=headers)
