"""One kernel's part of a package: the source that was timed, what it needs to run, its guards and the evidence."""

import ast
import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from kernelloop.errors import ProblemError
from kernelloop.folders import files_under, is_inside
from kernelloop.settings import header_folders

from ...problems.bundles import files_in, is_bundle
from ...problems.formats.captured.format import CAPTURE_MANIFEST, recording_of
from ...problems.formats.imports import excerpt, needed_files
from ...problems.formats.sizes import source_with_sizes, with_sizes
from ...problems.formats.table import format_of
from ...problems.spec import Problem
from ...problems.text import is_native, parse_python
from ...runtime.manifest import KernelManifest
from ...sandbox import options as judging
from ...sandbox.verdict import Verdict
from .guards import guards_of, unguarded_risks

_INCLUDE = Path(judging.__file__).with_name("include")
_INCLUDED = re.compile(r"#\s*include\s*[<\"\\]+([^>\"\\\n]+)")
_USES_INCLUDE = re.compile(r"include\s*[<\"\\]+kernelloop/|\bkernelloop_rng\b")


@dataclass(frozen=True)
class JudgedKernel:
    """A source, with the verdict that an export stands on."""

    problem: Problem
    source: str
    verdict: Verdict
    attempt: str
    confirmed: bool
    other_precisions: Sequence[Verdict] = ()
    """Correct verdicts on the same source, whose inputs the export serves too."""


@dataclass(frozen=True)
class ExportOptions:
    accept: Collection[str] = ()
    """Warnings of faults that no guard can see, with which to export all the same."""
    test_data: bool = False
    """Include a captured problem's weights, inputs and source, which its test needs."""


@dataclass(frozen=True)
class KernelExport:
    manifest: KernelManifest
    files: dict[str, bytes]
    """By path from the kernel's own folder."""
    recording: dict[str, Any] | None


def export_kernel(judged: JudgedKernel, options: ExportOptions, name: str | None = None) -> KernelExport:
    """With a `name`, it is one of several and lies in `kernels/NAME`."""
    problem, source, verdict = judged.problem, judged.source, judged.verdict
    _refuse_unfit(judged, options, name)
    settings, form, recording = verdict.options or judging.Options(), format_of(problem), recording_of(problem)
    verdicts = [verdict.model_copy(update={"options": settings}), *judged.other_precisions]
    modules, guards = guards_of(verdicts, recording, options.accept)
    own = {kernel_file_name(source, verdict): source}
    if is_bundle(source):
        own = {f"kernel/{path}": text for path, text in files_in(source).items()}
    cases = form.listed_cases(problem, backward=settings.backward)
    has_test_data = options.test_data or problem.format != "captured"
    bounds = sorted((error.bound, error.dtype) for each in verdicts for error in each.errors)
    manifest = KernelManifest(
        name=name or "kernel",
        folder=f"kernels/{name}" if name else ".",
        target_class=recording["class"] if recording else None,
        format=problem.format,
        reference=form.reference_file(problem, backward=settings.backward),
        entry=next(iter(own)),
        entry_class=settings.candidate_class,
        files={path: hashlib.sha256(text.encode()).hexdigest() for path, text in own.items()},
        device=verdict.environment.device.partition(":")[0] if verdict.environment else "cpu",
        copies_weights=settings.weights == "copy",
        allow_tf32=settings.allow_tf32,
        needs_tf32=any(each.verified.default_tf32 for each in verdicts if each.verified),
        rng=settings.rng,
        stateful=bool(verdict.verified and verdict.verified.stateful),
        takes_objects=bool(recording and recording["takes_objects"]),
        autocast=recording["autocast"] if recording else None,
        has_test_data=has_test_data,
        cases=[[with_sizes(values, settings.sizes) for values in case] for case in cases],
        bounds={dtype: bound for bound, dtype in bounds},
        index_names=recording["index_names"] if recording else [],
        indices=recording["indices"] if recording else None,
        modules=modules,
        guards=guards,
    )
    reference = dict(problem.files) if has_test_data else _code_needed_of(problem, own)
    if settings.sizes and not cases and has_test_data:
        reference[problem.entry] = source_with_sizes(problem.source, settings.sizes).encode()
    headers = _owners_headers(source) | (files_under(_INCLUDE) if uses_include(source) else {})
    files = {path: text.encode() for path, text in own.items()} | {"evidence.json": _evidence(judged, manifest)}
    files |= {f"problem/{path}": content for path, content in reference.items()}
    return KernelExport(manifest, files | {f"include/{path}": content for path, content in headers.items()}, recording)


def uses_include(source: str) -> bool:
    return _USES_INCLUDE.search(source) is not None


def kernel_file_name(source: str, verdict: Verdict) -> str:
    if is_bundle(source):
        return "kernel.txt"
    if not is_native(source):
        return "kernel.py"
    return "kernel.cu" if any(build.cuda for build in verdict.builds) else "kernel.cpp"


def _refuse_unfit(judged: JudgedKernel, options: ExportOptions, name: str | None) -> None:
    verdict, attempt = judged.verdict, judged.attempt
    if name is not None and not re.fullmatch(r"\w{1,200}", name, re.ASCII):
        raise ProblemError(f"{name[:200]!r} is not the name of a target.", "bad_target")
    if verdict.speedup is None or verdict.verified is None:
        found = "was not timed" if verdict.status == "correct" else f"is {verdict.status}"
        raise ProblemError(f"Attempt {attempt} {found}. Only a correct, timed attempt can be exported.", "not_correct")
    if risks := unguarded_risks(verdict, options.accept):
        advice = f"If that cannot happen in your use, export it with --accept {risks[0].code}."
        message = f"Attempt {attempt} has a fault that no guard can see. {risks[0].message}\n{advice}"
        raise ProblemError(message, risks[0].code)


def _evidence(judged: JudgedKernel, manifest: KernelManifest) -> bytes:
    """Without test data, it leaves out what may quote the user's inputs."""
    private = set() if manifest["has_test_data"] else {"output", "errors", "checked_inputs"}
    evidence = {
        "problem": judged.problem.name,
        "problem_digest": judged.problem.digest,
        "attempt": judged.attempt,
        "confirmed": judged.confirmed,
        "sha256": hashlib.sha256(judged.source.encode()).hexdigest(),
        "files": manifest["files"],
        "verdict": json.loads(judged.verdict.model_dump_json(exclude={"verified", *private})),
    }
    return json.dumps(evidence, indent=1).encode()


def _code_needed_of(problem: Problem, kernel: dict[str, str]) -> dict[str, bytes]:
    """Of a captured problem, only the definitions that the kernel names and the modules that it imports."""
    scripts = [text for path, text in kernel.items() if path.endswith(".py")]
    statements = (parse_python(problem.source) or ast.Module([], [])).body
    named = {x.id for x in ast.walk(parse_python(scripts[0]) or ast.Module([], [])) if isinstance(x, ast.Name)}
    entry = ast.unparse(ast.Module(excerpt(statements, named | {"check_output", "RNG", "ALLOW_TF32"}), [])) + "\n"
    code = {path: problem.files[path] for path in problem.files if path.endswith((".py", ".so"))}
    found = {problem.entry: entry.encode()}
    for root in ("", "source/"):
        under = {path.removeprefix(root): content for path, content in code.items() if path.startswith(root)}
        for text in (entry, *scripts):
            found |= {root + path: content for path, content in needed_files(problem.entry, text, under).items()}
    if any("_support/" in path for path in found):
        found |= {path: problem.files[path] for path in (CAPTURE_MANIFEST, "recording.json") if path in problem.files}
    return found


def _owners_headers(source: str) -> dict[str, bytes]:
    """What it includes from this machine's `KERNELLOOP_INCLUDE_PATH`, directly or not."""
    found: dict[str, bytes] = {}
    pending = [(name, "") for name in _INCLUDED.findall(source)]
    while pending:
        name, beside = pending.pop()
        places = ((root / at, at) for at in (os.path.normpath(f"{beside}{name}"), name) for root in header_folders())
        path, at = next(((x, at) for x, at in places if is_inside(at) and os.path.isfile(x)), (None, ""))  # noqa: PTH113
        if path and at not in found:
            found[at] = path.read_bytes()
            pending += [
                (each, f"{PurePosixPath(at).parent}/") for each in _INCLUDED.findall(found[at].decode(errors="replace"))
            ]
    return found
