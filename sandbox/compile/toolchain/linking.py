"""What both ways of building share at the link: where libraries are, and whether the result can be imported."""

import os
import re
import sysconfig
from pathlib import Path

from ..request import BuildRequest
from .job import BuildJob, BuildStep, command

_SYMBOLS = "symbols.txt"
_DRIVER_FOLDERS = [Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or ""), Path("/usr/lib64")]
_LIBRARY_NAMESPACES = {"std", "at", "c10", "c10d", "torch", "caffe2", "pybind11", "kernelloop", "operator"}


def library_env(job: BuildJob, request: BuildRequest) -> dict[str, str]:
    """Lets `-lcublas` and `-lcuda` be found: pip's packages and the driver have only `libNAME.so.VERSION`."""
    toolchain, links = job.toolchain, job.new_folder()
    wanted = set(re.findall(r"(?<!\S)-l\s*(\w+)", " ".join(request.ldflags)))
    folders = [package / "lib" for package in toolchain.pip_packages]
    folders += [toolchain.cuda_lib / "stubs"] if toolchain.cuda_home else []
    folders += [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    for name in sorted(wanted)[:32]:
        places = [*folders, *_DRIVER_FOLDERS] if name == "cuda" else folders
        if library := next((path for folder in places for path in sorted(folder.glob(f"lib{name[:200]}.so*"))), None):
            (links / f"lib{name}.so").symlink_to(library)
        elif name == "cuda":
            # Without a driver, an empty library of the same name lets the result load on a machine that has one.
            stub = command(toolchain.cxx, "-shared", "-xc++", "/dev/null", "-Wl,-soname,libcuda.so.1", "-o", "stub.so")
            (links / "libcuda.so").symlink_to(job.run(stub, job.new_folder()).artifact("stub.so"))
    toolkit = [toolchain.cuda_lib] if toolchain.cuda_home and toolchain.cuda_files != toolchain.cuda_home else []
    return {"LIBRARY_PATH": os.pathsep.join(map(str, [links, *toolkit]))}


def list_symbols(request: BuildRequest) -> str:
    """A command to run after the link, for `import_fault`."""
    # On a full disk nm would write nothing and still succeed. cat says so.
    return f'symbols=$({command("nm", "-DC", f"{request.name}.so")}) && printf "%s\\n" "$symbols" | cat >{_SYMBOLS}'


def undefined_symbols(link: BuildStep) -> str:
    return "\n".join(re.findall(r"^ +U (.*)", link.artifact(_SYMBOLS).read_text(errors="replace"), re.MULTILINE))


def import_fault(request: BuildRequest, link: BuildStep) -> str | None:
    """Why the library could not be imported, if it could not.

    A shared library links with symbols missing, and would fail only on import.
    """
    with link.artifact(_SYMBOLS).open(errors="replace") as file:
        symbols = file.read(2**26)
    words = set(re.findall(r"\w+", "\n".join(request.files.values())))
    # Another library might define the candidate's own functions.
    if not any(re.search(r"\.(so|a|o)\b|-L", flag) for flag in request.ldflags):
        for signature, name in re.findall(r"^ +U ((?:void )?([\w:]+)(?:<.*>)?\([^@\n]*)$", symbols, re.MULTILINE):
            parts = name.split("::")
            if parts[0] not in _LIBRARY_NAMESPACES and not name.startswith("THP") and words.issuperset(parts):
                return (
                    f"error: undefined symbol: {signature}\n"
                    f"`{parts[-1]}` is declared with these parameters, but no source defines it with the same ones."
                )
    if request.is_python_module and not re.search(rf" [TW] PyInit_{re.escape(request.name)}$", symbols, re.MULTILINE):
        return (
            f"error: the library defines no Python module named {request.name}. "
            "Pass `functions=[...]`, or write `PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { ... }`."
        )
    return None
