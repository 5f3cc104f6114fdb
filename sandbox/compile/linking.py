"""What both ways of building share at the link: where libraries are, and whether the result can be imported."""

import os
import re

from .job import Job, Step, command
from .request import BuildRequest

_SYMBOLS = "symbols.txt"
_LIBRARY_NAMESPACES = {"std", "at", "c10", "c10d", "torch", "caffe2", "pybind11", "kernelloop", "operator"}


def library_env(job: Job) -> dict[str, str]:
    """pip's NVIDIA packages have `libcublas.so.13` but no `libcublas.so`, which `-lcublas` looks for."""
    toolchain, links = job.toolchain, job.new_folder()
    for package in toolchain.pip_packages:
        for library in package.glob("lib/lib*.so.*"):
            link = links / f"{library.name.partition('.so.')[0]}.so"
            if not link.is_symlink():
                link.symlink_to(library)
    folders = [links, *([toolchain.cuda_lib / "stubs"] if toolchain.cuda_home else [])]
    drivers = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return {"LIBRARY_PATH": os.pathsep.join([*map(str, folders), *filter(None, drivers)])}


def list_symbols(request: BuildRequest) -> str:
    """A command to run after the link, for `import_fault`."""
    return f"{command('nm', '-DC', f'{request.name}.so')} >{_SYMBOLS}"


def import_fault(request: BuildRequest, link: Step) -> str | None:
    """A shared library links with symbols missing, and fails only when it is imported. Say so now, and say why."""
    with link.product(_SYMBOLS).open(errors="replace") as file:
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
