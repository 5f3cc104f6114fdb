"""The files that let Hugging Face's `kernels` load an export from its folder."""

import json
import keyword
from pathlib import Path
from typing import Any

from ..prompts.rendering import render_file


def hub_files(recording: dict[str, Any] | None, package_init: bytes, digest: str, device: str) -> dict[str, bytes]:
    """There are none unless it is a workload's target whose `forward` takes plain, positional arguments."""
    if not recording or recording["takes_objects"] or not isinstance(recording["parameters"], list):
        return {}
    name, parameters = recording["class"], recording["parameters"]
    if not all(
        isinstance(each, str) and each.isidentifier() and not keyword.iskeyword(each) for each in (name, *parameters)
    ):
        return {}
    metadata = {
        "name": f"kernelloop-k{digest[:12]}",
        "id": f"kernelloop_k{digest[:12]}",
        "version": 1,
        "license": "unknown",
    }
    metadata |= {"python-depends": [], "backend": {"type": device}}
    return {
        "layers.py": render_file(Path(__file__).with_name("layers.py.j2"), name=name, parameters=parameters).encode(),
        "metadata.json": json.dumps(metadata, indent=1).encode(),
        "__init__.py": package_init.replace(b"from .drop_in", b"from . import layers\nfrom .drop_in"),
    }
