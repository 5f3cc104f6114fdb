"""The files of a form. A browser forgets them with each page, so a refused form's are stored and listed again."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import TypeAdapter
from starlette.datastructures import FormData, UploadFile

from kernelloop.errors import KernelloopError, NotFound, Refused
from kernelloop.folders import is_inside

from ...problems.blobs import Blob, Content, FileSet, chunks_in
from ...problems.source.archives import MOST_MEMBERS, files_in_zip, is_zip, plain_path
from ..app.direct import DirectGateway
from ..records.problems import Sha256

_DIGESTS = TypeAdapter(dict[str, Sha256])


class KeptFiles(NamedTuple):
    """As a form shows them."""

    sizes: dict[str, int]
    field: str
    """Their digests by path, which the form sends back."""
    faults: list[str]

    @classmethod
    def of(cls, files: FileSet, faults: list[str] | None = None) -> "KeptFiles":
        sizes = {path: Blob.of(files.content(path)).size for path in sorted(files)}
        return cls(sizes, json.dumps(files.digests()), faults or [])


NO_FILES = KeptFiles.of(FileSet({}))


class FormFiles:
    def __init__(self, gateway: DirectGateway, form: FormData) -> None:
        """Takes all that can be read. `check` raises what was wrong with the rest."""
        self._gateway, self._faults = gateway, list[KernelloopError]()
        uploads = [each for each in form.getlist("file") if isinstance(each, UploadFile) and each.filename]
        self.names = [each.filename or "" for each in uploads]
        self.were_sent = bool(uploads or form.get("kept"))
        self.kept, self.chosen = self._read_kept(form), FileSet({})
        for upload in uploads:
            try:
                self.chosen |= self._read(upload)
            except KernelloopError as fault:
                self._faults.append(fault)

    @property
    def all(self) -> FileSet:
        return self.kept | self.chosen

    def check(self) -> None:
        if self._faults:
            raise self._faults[0]
        if len(self.all) > MOST_MEMBERS:
            raise Refused(f"A form takes {MOST_MEMBERS:,} files at most.", "too_large", 413)

    def remove(self, *paths: str) -> None:
        self.kept, self.chosen = (
            FileSet({path: each.content(path) for path in each if path not in paths})
            for each in (self.kept, self.chosen)
        )

    def keep(self) -> KeptFiles:
        """Store what has just been chosen, for the form that is shown next."""
        stored, faults = dict[str, Content](), list[str]()
        for path in self.chosen:
            try:
                stored[path] = self._gateway.blobs.keep(Blob.of(self.chosen.content(path)))
            except KernelloopError as fault:
                faults.append(f"{path} could not be kept, so choose it again. {fault}")
        return KeptFiles.of(self.kept | stored, faults[:3])

    def _read(self, upload: UploadFile) -> FileSet:
        name = upload.filename or ""
        if not is_inside(name):
            raise Refused(f"{name[:200]!r} cannot be the name of a file.", "bad_name")

        def read() -> Iterator[bytes]:
            upload.file.seek(0)
            return chunks_in(upload.file)

        whole = FileSet({plain_path(name): Blob(read, upload.size or 0)})
        found = files_in_zip(name, upload.file) if is_zip(name) else whole
        if twice := sorted(found.keys() & self.chosen.keys()):
            raise Refused(f"Two of the files are named {twice[0]}. Zip their folder, and choose that.", "bad_name")
        return found

    def _read_kept(self, form: FormData) -> FileSet:
        """From the problem that is being edited, or else from the store."""
        digests, dropped = _DIGESTS.validate_json(str(form.get("kept") or "{}")), form.getlist("drop")
        known, found = self._of_edited(str(form.get("like") or "")), dict[str, Content]()
        for path in (path for path in digests if path not in dropped and is_inside(path)):
            try:
                found[path] = known[digests[path]] if digests[path] in known else self._gateway.blobs.get(digests[path])
            except NotFound:
                self._faults.append(Refused(f"{path[:200]} is no longer kept. Choose it again.", "unknown_blob", 409))
        return FileSet(found)

    def _of_edited(self, reference: str) -> dict[str, Content]:
        try:
            files = FileSet(self._gateway.problem(self._gateway.problem_id(reference)).files)
        except NotFound:
            return {}
        return {digest: files.content(path) for path, digest in files.digests().items()}
