"""Reads a zip file as people's tools write it. Nothing is unpacked until it is asked for."""

import contextlib
import lzma
import re
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import BinaryIO

from kernelloop.errors import ProblemError
from kernelloop.folders import is_inside

from ..blobs import Blob, FileSet, chunks_in

MOST_MEMBERS = 1000
_ALWAYS_UNPACKED_BYTES, _MOST_RATIO = 10**9, 100
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError, OverflowError)


def is_zip(name: str) -> bool:
    """Whether a file is a zip, by its name alone, since torch's checkpoints are zip files too."""
    return name.lower().endswith(".zip")


def files_in_zip(name: str, file: BinaryIO) -> FileSet:
    """All but hidden files and the clutter of editors. `file` must stay open while they are read."""
    with _explained(name):
        archive = zipfile.ZipFile(file)
    members: dict[str, zipfile.ZipInfo] = {}
    for member in archive.infolist():
        if (path := _path_of(name, member)) is None:
            continue
        if members.setdefault(path, member) is not member:
            raise _refusal(f"{name} holds {path[:200]} twice.")
    if not 0 < len(members) <= MOST_MEMBERS:
        raise _refusal(f"{name} holds {len(members):,} files, and must hold 1 to {MOST_MEMBERS:,}.")
    unpacked = sum(member.file_size for member in members.values())
    if unpacked > max(_ALWAYS_UNPACKED_BYTES, _MOST_RATIO * file.seek(0, 2)):
        raise _refusal(f"{name} would unpack to over {_MOST_RATIO} times its size. Send its files unzipped.")
    return FileSet({path: Blob(partial(_read, name, archive, x), x.file_size) for path, x in members.items()})


def without_top_folder(files: FileSet) -> FileSet:
    """Strips the one folder that holds every file, as in a zip of a folder."""
    while all("/" in path for path in files) and len({path.partition("/")[0] for path in files}) == 1:
        files = FileSet({path.partition("/")[2]: files.content(path) for path in files})
    return files


def plain_path(written: str) -> str:
    """Windows takes `MODEL.PY` for a Python file, and Python here would not."""
    return re.sub(r"\.py$", ".py", PurePosixPath(written).as_posix(), flags=re.IGNORECASE)


def _path_of(name: str, member: zipfile.ZipInfo) -> str | None:
    """None for what is left out."""
    written = member.filename
    if not member.flag_bits & _UTF8_NAME:
        with contextlib.suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without saying so.
            written = written.encode("cp437").decode()
    written = unicodedata.normalize("NFC", written.replace("\\", "/"))
    if written.endswith("/"):
        return None
    if not is_inside(written):
        raise _refusal(f"{name} holds {written[:200]!r}, which is not a path inside one folder.")
    if any(part[0] == "." or part in _CLUTTER for part in PurePosixPath(written).parts):
        return None
    if stat.S_ISLNK(member.external_attr >> 16):
        raise _refusal(f"{written[:200]} in {name} is a link. Zip the file that it leads to.")
    if member.flag_bits & _ENCRYPTED:
        raise _refusal(f"{name} is protected by a password. Zip it again without one.")
    return plain_path(written)


def _read(name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with _explained(name), archive.open(member) as file:
        yield from chunks_in(file)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _refusal(f"{name} cannot be unpacked here: {error}. Zip it again with the usual Deflate.") from None
    except _DAMAGE as error:
        raise _refusal(f"{name} is not a zip file, or is damaged or cut short: {str(error)[:200]}.") from None


def _refusal(message: str) -> ProblemError:
    return ProblemError(message, "bad_zip")
