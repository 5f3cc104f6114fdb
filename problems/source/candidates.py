"""Turns a folder, or a SOL-ExecBench or flashinfer-bench solution, into one candidate. Free of torch."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from kernelloop.errors import InvalidCandidate

from ..bundles import MOST_FILES, bundle
from ..text import MAX_SOURCE_BYTES, check_size, clean_candidate, clean_source, decode_source

_PYTHON, _NATIVE = (".py",), (".cu", ".cpp", ".cc", ".cxx", ".c")
_SUFFIXES = (*_PYTHON, *_NATIVE, ".cuh", ".h", ".hpp", ".inl", ".inc", ".ptx")
_USUAL_ENTRIES = ("candidate.py", "submission.py", "solution.py", "kernel.py", "model_new.py", "main.py")
_DEFINES_CANDIDATE = re.compile(r"^(?:class ModelNew\b|ModelNew *=|def custom_kernel\b)", re.MULTILINE)
_SOLUTION_ENTRY = Path(__file__).with_name("solution_entry.py.txt")


def source_of_folder(folder: Path) -> str:
    """Its Python, CUDA and C++ files. Hidden folders, and those of builds and environments, are left out."""
    files: dict[str, bytes] = {}
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = sorted(x for x in subfolders if x[0] != "." and x not in ("build", "__pycache__", "venv"))
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "." and name.endswith(_SUFFIXES)):
            with path.open("rb") as file:
                files[path.relative_to(folder).as_posix()] = file.read(MAX_SOURCE_BYTES + 1)
            check_size(sum(map(len, files.values())))
            if len(files) > MOST_FILES:
                raise InvalidCandidate(f"{folder} holds over {MOST_FILES} source files.", "too_large")
    return source_of_files({name: decode_source(content) for name, content in files.items()})


def source_of_files(files: Mapping[str, str]) -> str:
    texts = {name: clean_source(text) for name, text in files.items()}
    if len(texts) == 1:
        return next(iter(texts.values()))
    entry = _entry_among(texts)
    return bundle({entry: texts.pop(entry)} | texts)


def _entry_among(texts: Mapping[str, str]) -> str:
    top = {name: text for name, text in texts.items() if "/" not in name}
    python = [name for name in top if name.endswith(_PYTHON)]
    defining = [name for name in python if _DEFINES_CANDIDATE.search(top[name])]
    usual = [name for name in _USUAL_ENTRIES if name in (defining or python)][:1]
    binding = [name for name in top if name.endswith(_NATIVE) and "PYBIND11_MODULE" in top[name]]
    if len(found := usual or defining or python or binding) != 1:
        among = f", among {', '.join(found[:5])}" if found else ""
        raise InvalidCandidate(f"It is not clear which file is the candidate{among}. Name it candidate.py.", "no_entry")
    return found[0]


def settled_candidate(text: str) -> str:
    """As `clean_candidate`. A solution's JSON becomes a bundle of its sources, with a file that calls them."""
    if not (text.lstrip("\ufeff \t\r\n").startswith("{") and '"sources"' in text):
        return clean_candidate(text)
    check_size(len(text))
    try:
        solution = json.loads(text.lstrip("\ufeff"))
        sources = {str(each["path"]): clean_source(each["content"]) for each in solution["sources"]}
        if solution["spec"]["entry_point"].partition("::")[0] not in sources:
            raise ValueError(f"its entry point {solution['spec']['entry_point']!r} is in none of its sources")
        facts = json.dumps({name: solution.get(name) for name in ("name", "definition", "spec")}, indent=1)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InvalidCandidate(f"This is not a whole solution: {cause}.", "bad_solution") from None
    entry = {"solution_entry.py": _SOLUTION_ENTRY.read_text(encoding="utf-8"), "solution.json": facts}
    return clean_candidate(bundle(entry | {f"sources/{name}": text for name, text in sources.items()}))
