"""Imports or builds a solution."""

import hashlib
import importlib
import json
import re
import sys

_NATIVE = (".cu", ".cpp", ".cc", ".cxx", ".c")


def load(folder):
    """Its function, and whether that is handed its outputs."""
    spec, sources = json.loads((folder / "solution.json").read_bytes())["spec"], folder / "sources"
    file, _, function = spec["entry_point"].partition("::")
    if file.endswith(".py"):
        sys.path.insert(0, str(sources))
        module = importlib.import_module(file.removesuffix(".py").replace("/", "."))
    else:
        module = _build(spec, sources)
    return getattr(module, function or "run"), spec.get("destination_passing_style", True)


def _build(spec, sources):
    from torch.utils.cpp_extension import load

    if (spec.get("binding") or ("tvm-ffi" if "language" in spec else "torch")) != "torch":
        raise NotImplementedError('Only solutions with "binding": "torch" can be built, and this one uses tvm-ffi.')
    files = sorted(path for path in sources.rglob("*") if path.is_file())
    given = spec.get("compile_options")
    options = {"cuda_cflags": ["-O3", "--use_fast_math"], "ld_flags": ["-lcuda"]} | given if given is not None else {}

    def flags(kind):
        """torch names the C++ standard that its headers need."""
        return [flag for flag in options.get(kind) or [] if not re.fullmatch(r"--?std=c\+\+1\d", flag)]

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    return load(
        f"solution_{digest}",
        [str(path) for path in files if path.suffix in _NATIVE],
        extra_cflags=flags("cflags"),
        extra_cuda_cflags=flags("cuda_cflags"),
        extra_ldflags=flags("ld_flags"),
        extra_include_paths=[str(sources)],
    )
