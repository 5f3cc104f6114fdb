"""A KernelBench run folder: its samples, and the problems that they answer. Free of torch."""

import re
from dataclasses import dataclass
from pathlib import Path

from kernelloop.errors import ProblemError

from ..plain_yaml import load_yaml
from ..text import decode_source

_SAMPLE_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")


@dataclass(frozen=True, order=True)
class Sample:
    level: int
    problem: int
    sample: int
    path: Path


def find_samples(folder: Path, level: int | None) -> list[Sample]:
    """Of one level, since `eval_results.json` has no place for a second."""
    samples = sorted(
        Sample(int(name[1]), int(name[2]), int(name[3]), path)
        for path in folder.iterdir()
        if (name := _SAMPLE_FILE.fullmatch(path.name)) and level in (None, int(name[1])) and path.is_file()
    )
    levels = sorted({sample.level for sample in samples})
    if not levels:
        raise ProblemError(f"{folder} holds no file named level_{level or 'L'}_problem_P_sample_S_kernel.py.")
    if len(levels) > 1:
        raise ProblemError(f"{folder} holds levels {levels}. Choose one with --level, and give each its own --out.")
    return samples


def generated_precision(folder: Path) -> str | None:
    """The precision that the samples were asked for, unless it is the problems' own."""
    try:
        precision = load_yaml(
            "generation_config.yaml", decode_source((folder / "generation_config.yaml").read_bytes())
        )["precision"]
    except (OSError, ProblemError, KeyError, TypeError):
        return None
    return precision if precision in ("fp16", "bf16") else None
