"""The files that let Hugging Face's `kernels` load an export from its folder."""

import hashlib
import json
import keyword
from pathlib import Path

from ...agent.prompts.rendering import render_file
from .kernel_export import KernelExport


def hub_files(export: KernelExport, templates: Path) -> dict[str, bytes]:
    """There are none unless it is a workload's target whose `forward` takes plain, positional arguments."""
    recording, device = export.recording, export.manifest["device"]
    digest = hashlib.sha256(export.files["evidence.json"]).hexdigest()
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
    layers = render_file(templates / "layers.py.j2", name=name, parameters=parameters, kernel=export.manifest["name"])
    return {"layers.py": layers.encode(), "metadata.json": json.dumps(metadata, indent=1).encode()}
