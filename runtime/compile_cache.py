"""Carries what a study compiled to the process that uses its package."""

import importlib
import io
import json
import os
import sys
import zipfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath

import torch

_ARTIFACTS, _TRITON, _GROUP = "artifacts", "triton", "__grp__"


def compile_cache_folder() -> Path:
    """Where a study leaves what it compiled, for its package to find on the same machine."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelloop"
    return Path(os.environ.get("KERNELLOOP_CACHE") or home).expanduser() / "compiled"


def saved_compile_cache() -> bytes:
    """All that this process has compiled. torch's own archive leaves out what g++ built, and kernels not Inductor's."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        if artifacts := torch.compiler.save_cache_artifacts():
            archive.writestr(_ARTIFACTS, artifacts[0])
        for path in _inductors_folder().glob("??/*.so"):
            archive.write(path, f"{path.parent.name}/{path.name}")
        for path in _tritons_folder().glob("*/*") if "triton" in sys.modules else ():
            if path.is_file() and not path.name.removeprefix(_GROUP).startswith(("triton_", "tmp.")):
                archive.write(path, f"{_TRITON}/{path.parent.name}/{path.name}")
    return packed.getvalue()


def load_compile_cache(digest: str) -> None:
    """Only the very file that the manifest names. Without it, torch and Triton compile anew."""
    with suppress(Exception):
        if sha256(content := (compile_cache_folder() / f"{digest}.zip").read_bytes()).hexdigest() != digest:
            return
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                if name == _ARTIFACTS:
                    torch.compiler.load_cache_artifacts(archive.read(name))
                else:
                    _unpack(PurePosixPath(name), archive.read(name))


def _unpack(name: PurePosixPath, content: bytes) -> None:
    path = (_tritons_folder() if name.parts[0] == _TRITON else _inductors_folder()) / name.parent.name / name.name
    if path.exists() or not name.parent.name.isalnum():
        return
    if name.name.startswith(_GROUP):  # Triton lists a kernel's files by their full paths.
        children = {each: str(path.with_name(each)) for each in json.loads(content)["child_paths"]}
        content = json.dumps({"child_paths": children}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_name(f"tmp.{os.getpid()}")).write_bytes(content)
    draft.replace(path)


def _inductors_folder() -> Path:
    return Path(importlib.import_module("torch._inductor.runtime.cache_dir_utils").cache_dir())


def _tritons_folder() -> Path:
    return Path(importlib.import_module("triton").knobs.cache.dir)
