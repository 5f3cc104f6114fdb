"""Tells the files of installed packages from the user's own."""

import importlib.metadata
import json
import site
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path


def is_installed(path: Path) -> bool:
    """Whether a judge can import it as it lies. The sources of an editable install are the user's own."""
    return not _installed_places().isdisjoint([path, *path.parents])


@cache
def _installed_places() -> frozenset[Path]:
    libraries = {*map(Path, [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()])}
    others = [folder for folder in _path_of_new_process() if folder not in libraries]
    return frozenset(libraries.union(*map(_packages_in, others)))


def _path_of_new_process() -> list[Path]:
    """With what .pth files and PYTHONPATH add, but not what this program has added for itself."""
    argv = [sys.executable, "-P", "-c", "import json, sys; print(); print(json.dumps(sys.path))"]
    printed = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    return [Path(entry).absolute() for entry in json.loads(printed.splitlines()[-1])]


def _packages_in(folder: Path) -> set[Path]:
    """Only an installer writes a RECORD. The user's own code may lie beside what it lists."""
    records = [each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[str(folder)])]
    names = {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}
    return {folder / name for name in names - {"", ".", ".."}}
