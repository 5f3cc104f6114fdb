"""Writes a folder of ours, whole or not at all, and never over anything that its user wrote or edited."""

import ctypes
import hashlib
import itertools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from .errors import ProblemError

RECORD = ".kernelloop-files.json"
"""The digests of what was written. A file that no longer has its digest is the user's."""
_UNRECORDED = (("evidence.json", "drop_in.py"), ("model.json", "graphs.py"), ("capture.json", "problem.py"))
"""The marks of folders from before there were records."""
_AT_CWD, _RENAME_EXCHANGE = -100, 2


class FolderInUse(ProblemError):
    code = "folder_in_use"


def write_folder(files: Mapping[str, bytes], folder: Path) -> None:
    """`files` are contents by relative path. What an earlier call wrote is replaced, and other files stay."""
    if outside := [name for name in files if not is_inside(name)]:
        raise ProblemError(f"{outside[0][:200]!r} is not a path inside the folder.")
    try:
        target = folder.resolve()
        is_unrecorded = _is_unrecorded(target)
        record = {} if is_unrecorded else _record_of(target)
        if not is_unrecorded:
            _refuse_clashes(folder, [x for x, new in files.items() if _is_users(target / x, record.get(x, []), new)])
        target.parent.mkdir(parents=True, exist_ok=True)
        can_swap = _is_movable(target) and (record or is_unrecorded or not any(target.glob("*")))
        if not can_swap:
            target.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kernelloop-", dir=target.parent if can_swap else target) as scratch:
            draft = Path(scratch, "draft")
            for name, content in {**files, RECORD: _record_text(files, {})}.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(content)
            if is_unrecorded:
                _set_aside(target)
            if not (can_swap and _swap(draft, target, record)):
                _move_each(draft, target, files, record)
    except OSError as error:
        raise ProblemError(f"Cannot write {error.filename or folder}: {error.strerror or error}.") from None


def remove_folder(folder: Path) -> None:
    """Removes only what `write_folder` wrote and nobody has edited."""
    write_folder({}, folder)
    with suppress(OSError):
        (folder / RECORD).unlink()
        folder.rmdir()


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raises now what `write_folder` would raise after a long search. `names` are sure to be written."""
    with suppress(OSError):
        if not _is_unrecorded(folder):
            record = _record_of(folder)
            _refuse_clashes(folder, [x for x in {*names, *record} if _is_users(folder / x, record.get(x, []), None)])


def files_under(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def free_name(path: Path) -> Path:
    """The first of `NAME_2`, `NAME_3` and so on that is not taken."""
    names = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(each for each in names if not os.path.lexists(each))


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\0" not in name


def _refuse_clashes(folder: Path, names: list[str]) -> None:
    if names:
        listed = ", ".join(sorted(names)[:3])
        raise FolderInUse(f"{folder} already holds {listed}, written or edited by you. Choose another folder.")


def _is_users(path: Path, digests: list[str], new: bytes | None) -> bool:
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or not path.is_file():
        return True
    return (content := path.read_bytes()) != new and _digest(content) not in digests


def _is_unrecorded(folder: Path) -> bool:
    return not (folder / RECORD).exists() and any(all((folder / x).is_file() for x in marks) for marks in _UNRECORDED)


def _record_of(folder: Path) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, AttributeError, TypeError):
        return {name: [*held] for name, held in json.loads((folder / RECORD).read_bytes()).items() if is_inside(name)}
    return {}


def _record_text(files: Mapping[str, bytes], earlier: dict[str, list[str]]) -> bytes:
    own = {name: [_digest(content), *earlier.get(name, [])] for name, content in files.items()}
    return json.dumps(earlier | own, indent=0).encode()


def _is_movable(folder: Path) -> bool:
    """Whether the folder can be swapped whole. A shell that stands in it would be left in a deleted folder."""
    return not (Path.cwd().is_relative_to(folder) or os.path.ismount(folder)) and os.access(folder.parent, os.W_OK)


def _set_aside(folder: Path) -> None:
    """Keeps an earlier version's package under another name, since nothing tells which files were edited."""
    if not _is_movable(folder):
        raise FolderInUse(f"{folder} was written by an earlier kernelloop, and may be edited. Choose another folder.")
    aside = folder.with_name(f"{folder.name}-previous")
    folder.rename(aside := free_name(aside) if os.path.lexists(aside) else aside)
    warnings.warn(f"{folder} was written by an earlier kernelloop, and is kept as {aside}.", stacklevel=4)


def _swap(draft: Path, folder: Path, record: dict[str, list[str]]) -> bool:
    """Swaps the draft in atomically, with the user's own files linked into it.

    Returns False where the file system cannot.
    """
    if not os.path.lexists(folder):
        draft.rename(folder)
        return True
    try:
        for parent, subfolders, names in os.walk(folder, onerror=_raise):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            for path in (Path(parent, name) for name in (*subfolders, *names)):
                _keep_if_users(path, draft / path.relative_to(folder), record, path.relative_to(folder).as_posix())
    except OSError:
        return False
    shutil.copymode(folder, draft)
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    return exchange is not None and exchange(_AT_CWD, bytes(draft), _AT_CWD, bytes(folder), _RENAME_EXCHANGE) == 0


def _keep_if_users(path: Path, place: Path, record: dict[str, list[str]], name: str) -> None:
    if path.is_dir() and not path.is_symlink():
        if not any(each.startswith(f"{name}/") for each in record):
            place.mkdir(parents=True, exist_ok=True)
    elif not place.exists() and _is_users(path, record.get(name, []), None):
        place.parent.mkdir(parents=True, exist_ok=True)
        os.link(path, place, follow_symlinks=False)


def _move_each(draft: Path, folder: Path, files: Mapping[str, bytes], record: dict[str, list[str]]) -> None:
    """Moves the files in one by one, during which the package cannot be imported.

    The record knows the old files and the new, so a retry succeeds.
    """
    (draft / "both").write_bytes(_record_text(files, record))
    (draft / "both").replace(folder / RECORD)
    for name, digests in sorted(record.items(), key=lambda item: item[0] != "__init__.py"):
        if (name == "__init__.py" or name not in files) and not _is_users(folder / name, digests, None):
            (folder / name).unlink(missing_ok=True)
    for name in [*sorted(files, key=lambda name: name == "__init__.py"), RECORD]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)


def _raise(error: OSError) -> None:
    raise error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
