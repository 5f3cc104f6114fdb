"""Draws candidates from a folder, and learns what each one asks to have built."""

import json
import random
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelloop.problems.text import clean_candidate, decode_source
from kernelloop.sandbox.compile.request import BuildRequest
from kernelloop.sandbox.isolation.confine import run_confined

from kernelloop.errors import InvalidCandidate

_PROBLEM_SUFFIX = ".problem.py"


@dataclass(frozen=True)
class Sample:
    path: Path
    source: str
    request: BuildRequest
    """The first CUDA extension that it builds."""

    @property
    def problem(self) -> Path | None:
        path = self.path.with_name(self.path.name.partition(".")[0] + _PROBLEM_SUFFIX)
        return path if path.exists() else None


def draw(folder: Path, count: int, seed: int = 0) -> list[Sample]:
    """Up to `count` distinct files with inline CUDA. One that never reaches its build is passed over."""
    paths = sorted(path for pattern in ("*.py", "*.py.txt") for path in folder.rglob(pattern))
    random.Random(seed).shuffle(paths)
    sources: dict[str, Path] = {}
    for path in paths:
        source = _read(path)
        if "load_inline" in source and "__global__" in source:
            sources.setdefault(source, path)
        if len(sources) >= count * 3 // 2 + 2:
            break
    found = zip(sources.items(), _requests(list(sources)), strict=True)
    return [Sample(path, source, request) for (source, path), request in found if request][:count]


def _read(path: Path) -> str:
    try:
        return "" if path.name.endswith(_PROBLEM_SUFFIX) else clean_candidate(decode_source(path.read_bytes()))
    except (InvalidCandidate, OSError):
        return ""


def _requests(sources: list[str]) -> list[BuildRequest | None]:
    """Importing a candidate runs it, so that happens in the sandbox."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "sources.json").write_text(json.dumps(sources))
        script = Path(__file__).with_name("corpus_main.py").read_text()
        finished = run_confined([sys.executable, "-c", script], scratch=scratch, timeout=120 + 5 * len(sources))
        if finished.returncode != 0:
            raise RuntimeError(f"could not read the corpus:\n{finished.output[-2000:]}")
        files = [scratch / f"{index}.json" for index in range(len(sources))]
        return [BuildRequest.model_validate_json(file.read_bytes()) if file.exists() else None for file in files]
