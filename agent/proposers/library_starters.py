"""Makes a candidate of the kernel library's operators, for a target of a workload in which they were found."""

from pathlib import Path
from typing import Literal

from kernelloop.errors import InvalidCandidate

from ...ops.matching.records import PROGRAMS_FILE, TargetPrograms
from ...ops.table import OPERATORS, files_for
from ...problems.bundles import bundle
from ...problems.source.catalog import Starter
from ...problems.spec import Problem
from ..prompts.rendering import render_file


def library_starters(problem: Problem, device: Literal["cpu", "cuda"]) -> list[Starter]:
    if problem.format != "captured" or PROGRAMS_FILE not in problem.files:
        return []
    try:
        target = TargetPrograms.model_validate_json(problem.files[PROGRAMS_FILE])
        library = {f"kernelloop_ops/{name}": text for name, text in files_for(device).items()}
        source = bundle({"kernel.py": entry_source(target, device)} | library)
    except (ValueError, InvalidCandidate):  # A problem's files are its user's to edit.
        return []
    return [Starter(f"library: {', '.join(target.operators)}"[:120], source, device)]


def entry_source(target: TargetPrograms, device: str) -> str:
    """The file that runs the target's programs. It imports the library as `kernelloop_ops`."""
    knobs = {name: OPERATORS.get(name, {}) if device == "cuda" else {} for name in target.tuned}
    template = Path(__file__).with_name("library_starter.py.j2")
    return render_file(template, target=target, device=device, operators=OPERATORS, knobs=knobs)
