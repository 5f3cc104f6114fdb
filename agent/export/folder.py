"""A folder that works without kernelloop: the source that was timed, a drop-in, a test and the evidence."""

import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from kernelloop.errors import ProblemError
from kernelloop.settings import header_folders

from ...problems import captured
from ...problems.bundles import files_in, is_bundle
from ...problems.formats.captured.format import recording_of
from ...problems.formats.sizes import source_with_sizes, with_sizes
from ...problems.formats.table import format_of
from ...problems.spec import Problem
from ...problems.text import is_native
from ...sandbox import options as judging
from ...sandbox.verdict import Verdict
from ..prompts.rendering import render_markdown
from .hub_layout import hub_files

EVIDENCE = "evidence.json"
MODEL_CONTENTS = "model.json"
SUPPORT = Path(__file__).with_name("standalone")
_SIGNATURES = Path(captured.__file__).with_name("signatures.py")
_INCLUDE = Path(judging.__file__).with_name("include")
_INCLUDED = re.compile(r"#\s*include\s*[<\"\\]+([^>\"\\\n]+)")
_USES_INCLUDE = re.compile(r"include\s*[<\"\\]+kernelloop/|\bkernelloop_rng\b")


def export_files(
    problem: Problem,
    source: str,
    verdict: Verdict,
    *,
    attempt: str,
    confirmed: bool,
    package: str = "kernel",
    other_precisions: Sequence[Verdict] = (),
) -> dict[str, bytes]:
    """Contents by relative path. `package` is the folder's name, for the example in its README.

    `other_precisions` are correct verdicts on the same source, whose inputs the export serves too.
    """
    if verdict.speedup is None:
        found = "was not timed" if verdict.status == "correct" else f"is {verdict.status}"
        raise ProblemError(f"Attempt {attempt} {found}. Only a correct, timed attempt can be exported.", "not_correct")
    setup = _setup(problem, source, verdict, other_precisions)
    kernel_files = {setup["kernel"]: source.encode()}
    if is_bundle(source):
        kernel_files = {f"kernel/{name}": text.encode() for name, text in files_in(source).items()}
        setup["kernel"] = next(iter(kernel_files))
    evidence = {
        "problem": problem.name,
        "problem_digest": problem.digest,
        "attempt": attempt,
        "confirmed": confirmed,
        "sha256": hashlib.sha256(source.encode()).hexdigest(),
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in kernel_files.items()},
        "setup": setup,
        "verdict": json.loads(verdict.model_dump_json()),
    }
    facts = {"problem": problem, "verdict": verdict, "setup": setup, "confirmed": confirmed}
    readme = render_markdown(Path(__file__).with_name("readme.md.j2"), package=package_name(package), **facts)
    files = {**kernel_files, EVIDENCE: json.dumps(evidence, indent=1).encode()}
    files |= {"README.md": readme.encode(), **files_under(SUPPORT), "signatures.py": _SIGNATURES.read_bytes()}
    files |= {f"problem/{name}": content for name, content in problem.files.items()}
    digest = hashlib.sha256(f"{problem.digest} {attempt}".encode()).hexdigest()
    files |= hub_files(setup["recording"], files["__init__.py"], digest, setup["device"])
    if (sizes := (verdict.options or judging.Options()).sizes) and not setup["cases"]:
        files[f"problem/{problem.entry}"] = source_with_sizes(problem.source, sizes).encode()
    files |= {f"include/{name}": content for name, content in _owners_headers(source).items()}
    if uses_include(source):
        files |= {f"include/{name}": content for name, content in files_under(_INCLUDE).items()}
    return files


def write_export(files: dict[str, bytes], folder: Path) -> None:
    """Only an earlier export is overwritten."""
    try:
        clashes = [name for name, new in files.items() if (old := folder / name).exists() and old.read_bytes() != new]
        if clashes and not _is_export(folder):
            raise ProblemError(f"{folder} already holds {', '.join(sorted(clashes)[:3])}. Choose another folder.")
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise ProblemError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None


def zipped(files: dict[str, bytes], folder: str) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(f"{folder}/{name}", content)
    return packed.getvalue()


def package_name(name: str) -> str:
    """A name that Python can import."""
    return re.sub(r"^(?=\d)|^$", "kernel_", re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_"))


def uses_include(source: str) -> bool:
    return _USES_INCLUDE.search(source) is not None


def kernel_file_name(source: str, verdict: Verdict) -> str:
    if is_bundle(source):
        return "kernel.txt"
    if not is_native(source):
        return "kernel.py"
    return "kernel.cu" if any(build.cuda for build in verdict.builds) else "kernel.cpp"


def _setup(problem: Problem, source: str, verdict: Verdict, others: Sequence[Verdict]) -> dict[str, Any]:
    """What the exported code must know to load the kernel as the judge did."""
    options = verdict.options or judging.Options()
    form = format_of(problem)
    cases = form.listed_cases(problem, backward=options.backward)
    checked = (case for each in (verdict, *others) for case in each.checked_inputs)
    inputs = (tuple(line for line in case if "upstream_gradients" not in line) for case in checked)
    return {
        "format": problem.format,
        "reference": form.reference_file(problem, backward=options.backward),
        "kernel": kernel_file_name(source, verdict),
        "class": options.candidate_class,
        "device": verdict.environment.device.partition(":")[0] if verdict.environment else "cpu",
        "precision": options.precision,
        "other_precisions": [each.options.precision for each in others if each.options],
        "recording": recording_of(problem),
        "copies_weights": options.weights == "copy",
        "allow_tf32": options.allow_tf32,
        "rng": options.rng,
        "backward": form.has_gradients(problem, options),
        "cases": [[with_sizes(values, options.sizes) for values in case] for case in cases],
        "inputs": list(dict.fromkeys(inputs)),
    }


def _owners_headers(source: str) -> dict[str, bytes]:
    """What it includes from this machine's `KERNELLOOP_INCLUDE_PATH`, directly or not."""
    found: dict[str, bytes] = {}
    pending = [(name, "") for name in _INCLUDED.findall(source)]
    while pending:
        name, beside = pending.pop()
        places = ((root / at, at) for at in (os.path.normpath(f"{beside}{name}"), name) for root in header_folders())
        path, at = next(((x, at) for x, at in places if _is_inside(at) and os.path.isfile(x)), (None, ""))  # noqa: PTH113
        if path and at not in found:
            found[at] = path.read_bytes()
            pending += [
                (each, f"{PurePosixPath(at).parent}/") for each in _INCLUDED.findall(found[at].decode(errors="replace"))
            ]
    return found


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def files_under(folder: Path) -> dict[str, bytes]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _is_export(folder: Path) -> bool:
    pairs = ((EVIDENCE, "drop_in.py"), (MODEL_CONTENTS, "graphs.py"))
    return any(all((folder / name).is_file() for name in pair) for pair in pairs)
