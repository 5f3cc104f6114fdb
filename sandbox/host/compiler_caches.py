"""Moves what Triton and Inductor have compiled from one confined process's folder to another's."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

INDUCTOR_FOLDER = "inductor"
TRITON_FOLDER = f"{INDUCTOR_FOLDER}/triton"
LARGEST_BYTES = 2**29


def carry_over(ended: Path, fresh: Path) -> None:
    """Copies compiler caches from an ended process's scratch folder to that of one which has run no candidate."""
    with suppress(OSError):
        # Without a GPU, the times of an autotuner are made up.
        files = [path for path in plain_files(ended / INDUCTOR_FOLDER) if not path.name.endswith(".autotune.json")]
        if sum(path.stat().st_size for path in files) <= LARGEST_BYTES:
            for path in files:
                (copy := fresh / path.relative_to(ended)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            point_groups_here(fresh)


def point_groups_here(scratch: Path) -> None:
    """Rewrites the paths in a moved Triton cache.

    Triton lists a kernel's files by their full paths, and compiles it again if one is missing.
    """
    for group in (scratch / TRITON_FOLDER).glob("*/__grp__*"):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            paths = {name: str(group.parent / name) for name in json.loads(group.read_text())["child_paths"]}
            group.write_text(json.dumps({"child_paths": paths}))


def plain_files(folder: Path) -> list[Path]:
    """The regular files under a folder. Links are left out, since one could lead to files that the sandbox hides."""
    if folder.is_symlink():
        return []
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if not path.is_symlink() and path.is_file()]
