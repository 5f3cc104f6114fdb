"""The files of a package: one kernel as a drop-in, or a whole model's kernels and graphs under one `accelerate`."""

import io
import json
import keyword
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelloop.errors import ProblemError
from kernelloop.folders import files_under

from ... import runtime
from ...agent.prompts.rendering import render_file, render_markdown
from ...runtime.manifest import MANIFEST, CallGuard, PackageManifest, PlanManifest
from ..records import Recipe, Study
from .guards import call_text
from .hub_layout import hub_files
from .kernel_export import ExportOptions, JudgedKernel, KernelExport, export_kernel

TOP_FILES = ("__init__.py", "README.md", "test_kernel.py", MANIFEST)
"""Every package has these."""
_TEMPLATES = Path(__file__).with_name("templates")


def kernel_package(judged: JudgedKernel, folder_name: str, options: ExportOptions | None = None) -> dict[str, bytes]:
    """Contents by relative path."""
    export = export_kernel(judged, options or ExportOptions())
    calls = [(call_text(guard), ", ".join(guard["held"])) for guard in export.manifest["guards"]]
    facts = {"judged": judged, "verdict": judged.verdict, "kernel": export.manifest, "calls": calls}
    readme = _readme("kernel.md.j2", folder_name, **facts)
    return package_files([export], None) | readme


def study_package(study: Study, exports: Sequence[KernelExport], folder_name: str) -> dict[str, bytes]:
    if study.progress.end_to_end is None:
        raise ProblemError(f"Study {study.id} has found no gain, so there is nothing to export.", "no_gain")
    recipe = study.progress.shipped
    calls = {export.manifest["name"]: [*map(_ranges_text, export.manifest["guards"])] for export in exports}
    return package_files(exports, recipe) | _readme("model.md.j2", folder_name, study=study, recipe=recipe, calls=calls)


def package_files(exports: Sequence[KernelExport], recipe: Recipe | None) -> dict[str, bytes]:
    """All but the README. Without a `recipe`, the one kernel stands for the model itself."""
    manifest = PackageManifest(plan=recipe and _plan_manifest(recipe), kernels=[x.manifest for x in exports])
    files = {f"runtime/{path}": content for path, content in files_under(Path(runtime.__file__).parent).items()}
    files[MANIFEST] = json.dumps(manifest, indent=1).encode()
    test = render_file(_TEMPLATES / "test_kernel.py.j2").encode()
    for export in exports:
        own = export.files | hub_files(export, _TEMPLATES) | {"test_kernel.py": test}
        if recipe:
            own["__init__.py"] = render_file(_TEMPLATES / "kernel_init.py.j2", layers="layers.py" in own).encode()
        files |= {Path(export.manifest["folder"], path).as_posix(): content for path, content in own.items()}
    init = render_file(_TEMPLATES / "init.py.j2", layers="layers.py" in files)
    return files | {"__init__.py": init.encode(), "test_kernel.py": test}


def import_line(folder_name: str) -> str:
    """Python that gets `accelerate` from a folder of this name."""
    if folder_name.isidentifier() and not keyword.iskeyword(folder_name):
        return f"from {folder_name} import accelerate"
    if "." in folder_name:
        return f"from {package_name(folder_name)} import accelerate  # Once the folder has that name."
    return f"import importlib; accelerate = importlib.import_module({folder_name!r}).accelerate"


def zipped(files: dict[str, bytes], folder: str) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(f"{folder}/{name}", content)
    return packed.getvalue()


def package_name(name: str) -> str:
    """A name that Python can import."""
    return re.sub(r"^(?=\d)|^$", "kernel_", re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_"))


def _ranges_text(guard: CallGuard) -> str:
    """The arguments whose sizes vary, or all of them if none does."""
    arguments = re.sub(r"input\['(\w+)'\]", r"\1", call_text(guard)).split("; ")
    return "; ".join([each for each in arguments if " to " in each] or arguments)


def _plan_manifest(recipe: Recipe) -> PlanManifest:
    entries: Any = [entry.model_dump() for entry in recipe.entries]
    plan = recipe.plan.model_dump(exclude={"kernels"})
    return PlanManifest(**plan, compile_cache=recipe.compile_cache, entries=entries)


def _readme(template: str, folder_name: str, **facts: Any) -> dict[str, bytes]:
    text = render_markdown(_TEMPLATES / template, **facts)
    # The line is code, and must not be escaped as Markdown.
    return {"README.md": text.replace("IMPORT_LINE", import_line(folder_name), 1).encode()}
