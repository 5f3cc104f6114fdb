"""Finds the problems in a checkout of a public set, and names them. Free of torch."""

import re
from collections.abc import Iterator
from pathlib import Path

from kernelloop.errors import ProblemError

from ..plain_yaml import load_yaml
from ..text import decode_source

GPUMODE_PREFIX = "gpumode-"


def kernelbench_name(level: int, number: int) -> str:
    return f"L{level}-{number}"


def find_problem_set(folder: Path) -> dict[str, Path]:
    """By name, the problems of a checkout of a public set, or of a part of one."""
    folder = folder.resolve()
    return find_kernelbench(folder) | dict([*_robust_kbench(folder), *_gpumode(folder), *_definitions(folder)])


def find_kernelbench(folder: Path) -> dict[str, Path]:
    folder = folder.resolve()
    found = [
        (int(level[1]), int(number[1]), path)
        for level_folder in (folder, *folder.glob("level*"), *folder.glob("KernelBench/level*"))
        if (level := re.fullmatch(r"level_?(\d+)", level_folder.name))
        for path in level_folder.glob("*.py")
        if (number := re.match(r"(\d+)_", path.name))
    ]
    return {kernelbench_name(level, number): path for level, number, path in sorted(found)}


def _robust_kbench(folder: Path) -> Iterator[tuple[str, Path]]:
    tasks = folder / "tasks" if (folder / "tasks").is_dir() else folder
    for path in sorted(path for depth in (1, 2, 3) for path in tasks.glob("*/" * depth + "func_*ward.py")):
        converted = re.search(r"/level_(\d+)/task_(\d+)$", path.parent.as_posix())
        name = kernelbench_name(int(converted[1]), int(converted[2])) if converted else path.parent.name
        yield f"robust-{name}" + ("-backward" if path.name == "func_backward.py" else ""), path


def _gpumode(folder: Path) -> Iterator[tuple[str, Path]]:
    """A leaderboard's name is not its folder's: each set lists both in a YAML file."""
    for listing in sorted([*folder.glob("*.yaml"), *folder.glob("problems/*.yaml")]):
        try:
            boards = load_yaml(listing.name, decode_source(listing.read_bytes()))["problems"]
            found = [(f"{GPUMODE_PREFIX}{board['name']}", listing.parent / board["directory"]) for board in boards]
        except (ProblemError, KeyError, TypeError):
            continue  # Some other YAML file.
        yield from found


def _definitions(folder: Path) -> Iterator[tuple[str, Path]]:
    """SOL-ExecBench's, and those of flashinfer-bench that have workloads."""
    for path in sorted(path for depth in (1, 2, 3, 4) for path in folder.glob("*/" * depth + "definition.json")):
        yield "sol-" + "-".join(path.parent.relative_to(folder).parts[-2:]), path.parent
    for path in sorted(folder.glob("definitions/**/*.json")):
        if (folder / "workloads" / path.relative_to(folder / "definitions")).with_suffix(".jsonl").is_file():
            yield f"flashinfer-{path.stem}", path
