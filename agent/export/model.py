"""A package that accelerates a whole model: one export for each kept target, under one `accelerate`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..prompts.rendering import render_markdown
from .folder import MODEL_CONTENTS, SUPPORT, files_under, package_name


def model_files(exports: Mapping[str, Mapping[str, bytes]], *, cuda_graphs: bool) -> dict[str, bytes]:
    """`exports` holds the files of each target's export, by its name."""
    files = files_under(Path(__file__).with_name("whole_model")) | {"kernels/__init__.py": b""}
    files["snapshot.py"] = (SUPPORT / "snapshot.py").read_bytes()
    files[MODEL_CONTENTS] = json.dumps({"targets": list(exports), "cuda_graphs": cuda_graphs}).encode()
    return files | {f"kernels/{name}/{path}": data for name, own in exports.items() for path, data in own.items()}


def model_readme(package: str, **facts: Any) -> bytes:
    return render_markdown(Path(__file__).with_name("model.md.j2"), package=package_name(package), **facts).encode()
