"""The names that torch's full headers bring. It tells a typo from a name that our lean headers merely lack."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from ..toolchain.compilers import digest_files, digest_of
from ..toolchain.job import BuildJob, command
from ..toolchain.plan import NeedsStock

_SCRIPT = Path(__file__).with_name("vocabulary_main.py")
_NAMES = "names.json"
_loaded: dict[str, "Vocabulary"] = {}


@dataclass(frozen=True)
class Vocabulary:
    macros: frozenset[str]
    """Those without arguments."""
    call_macros: frozenset[str]
    globals: frozenset[str]
    scoped: frozenset[str]
    """Named at the top level of some namespace."""
    words: frozenset[str]
    """Every identifier, even a parameter's."""

    def could_supply(self, name: str, *, qualified: bool) -> bool:
        kinds = [self.macros, self.call_macros, self.globals, *([self.scoped] if qualified else [])]
        return any(name in kind for kind in kinds)


def stock_vocabulary(job: BuildJob, cuda: bool) -> Vocabulary:
    """The names in the headers that `load_inline` always includes. Kept in memory, since every build reads them."""
    key = digest_of(job.toolchain.digest, cuda)
    if key not in _loaded:
        _loaded[key] = header_vocabulary(job, ["torch/extension.h", *(["cuda.h"] if cuda else [])], cuda)
    return _loaded[key]


def header_vocabulary(job: BuildJob, headers: list[str], cuda: bool) -> Vocabulary:
    toolchain = job.toolchain
    preprocessor = [toolchain.nvcc, "-Xcompiler", "-dD,-P", "-x", "cu"] if cuda else [toolchain.cxx, "-dD", "-P"]
    expand = command(*preprocessor, toolchain.standard, *toolchain.system_includes(cuda), "-E", "all.cpp")
    script = f"{expand} >all.ii && {command(sys.executable, '-P', _SCRIPT)} <all.ii >{_NAMES}"
    source = "".join(f"#include <{header}>\n" for header in headers)
    key = digest_of("vocabulary", toolchain.digest, digest_files([_SCRIPT]), headers, cuda)
    step = job.shared(key, script, {"all.cpp": source}, [_NAMES])
    if not step.ok:
        raise NeedsStock(f"{headers[0]} cannot be preprocessed by itself")
    return Vocabulary(
        **{kind: frozenset(names) for kind, names in json.loads(step.artifact(_NAMES).read_bytes()).items()}
    )
