"""Makes candidates of the kernel library's blocks, for a target of a workload."""

from pathlib import Path
from typing import Literal

from ...ops.library import BLOCKS, files_for
from ...problems.bundles import bundle
from ...problems.formats.captured.format import recording_of
from ...problems.source.catalog import Starter
from ...problems.spec import Problem
from ..prompts.rendering import render_file


def library_starters(problem: Problem, device: Literal["cpu", "cuda"]) -> list[Starter]:
    recording = recording_of(problem)
    held = [set(each) for each in recording["configurations"]] if recording else []
    return [
        Starter(label, starter_source(block, device), device)
        for label, (block, suits) in BLOCKS.items()
        if held and all(map(suits, held))
    ]


def starter_source(block: str, device: str) -> str:
    """A candidate of several files: one that chooses the block, and the library as it is."""
    entry = render_file(Path(__file__).with_name("library_starter.py.j2"), block=block, device=device)
    return bundle({"kernel.py": entry} | {f"kernelloop_ops/{name}": text for name, text in files_for(device).items()})
