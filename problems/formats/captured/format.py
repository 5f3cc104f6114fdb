"""A folder written by `capture`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelloop.errors import ProblemError

from ...blobs import content_of
from ...spec import Problem, ProblemSettings
from ...text import decode_source
from ..base import ProblemFormat
from ..files import ProblemFiles

if TYPE_CHECKING:
    from ...task import Task

CAPTURE_MANIFEST = "capture.json"
_RECORDED = ("class", "parameters", "index_names", "configurations", "kinds", "takes_objects")
_OPTIONAL = ("indices", "calls", "autocast", "structures")


def recording_of(problem: Problem) -> dict[str, Any] | None:
    """Its configurations and kinds of call, if it was recorded from a workload."""
    with suppress(KeyError, ValueError, TypeError, RecursionError):
        facts = json.loads(problem.files["recording.json"]) if problem.format == "captured" else {}
        return {name: facts[name] for name in _RECORDED} | {name: facts.get(name) for name in _OPTIONAL}
    return None


def structures_of(problem: Problem) -> list[str]:
    """Digests of what its module computes, if it was recorded from a workload."""
    found = (recording_of(problem) or {}).get("structures")
    return [each for each in found if isinstance(each, str)] if isinstance(found, list) else []


class CapturedFormat(ProblemFormat):
    name = "captured"

    def recognize(self, found: ProblemFiles) -> Problem | None:
        files = found.files
        if found.chosen not in (None, "problem.py") or CAPTURE_MANIFEST not in files or "problem.py" not in files:
            return None
        try:
            listed = [str(path) for path in json.loads(decode_source(files[CAPTURE_MANIFEST]))["files"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ProblemError(f"{CAPTURE_MANIFEST} is damaged. Capture the module again.") from None
        if missing := [path for path in listed if path not in files]:
            raise ProblemError(f"The captured folder lacks {', '.join(missing[:5])}. Capture the module again.")
        saved = {path: content_of(files, path) for path in [*listed, CAPTURE_MANIFEST] if path != "problem.py"}
        return Problem(name=found.name, format=self.name, files=found.with_imports("problem.py") | saved)

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from .task import CapturedTask

        task = CapturedTask(folder / problem.entry, settings)
        task.index_names = (recording_of(problem) or {}).get("index_names", ())
        return task
