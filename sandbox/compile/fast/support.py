"""What the fast path builds once and then shares: the precompiled header and the binding library."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..toolchain.compilers import NATIVE, digest_of, native_digest
from ..toolchain.flags import processor_for
from ..toolchain.job import BuildJob, command
from ..toolchain.plan import NeedsStock
from .vocabulary import stock_vocabulary

BINDING = "kernelloop_binding"
LEAN_INCLUDES = [f"-I{NATIVE / 'lean'}", f"-I{NATIVE}"]
_HEADER = "precompiled.h"
# These cannot make a precompiled header unusable. Macros can, but g++ then sees that, and reads the header's text.
_IRRELEVANT = re.compile(r"-[DUILlWw].*|-isystem.*|-f(no-)?(unroll(-all)?-loops|tree-[a-z-]*vectorize|PIC)")


def precompiled_header(job: BuildJob, flags: list[str]) -> Path:
    """The header to `-include`, with its compiled form beside it. With flags that g++ refuses, there is none."""
    last = {kind: [flag for flag in flags if re.match(kind, flag)][-1:] for kind in ("-O", "--?std=")}
    level = ["-O2" if flag in ("-O", "-O1", "-O3") else flag for flag in last["-O"] if flag != "-O0"]
    others = [flag for flag in flags if not _IRRELEVANT.fullmatch(flag) and not re.match("-O|--?std=", flag)]
    # libstdc++ and torch both test NDEBUG.
    own = ["-fPIC", *last["--?std="], *level, *others, *(["-DNDEBUG"] if "-DNDEBUG" in flags else [])]
    toolchain = job.toolchain
    script = command(toolchain.cxx, *LEAN_INCLUDES, *toolchain.system_includes(False), *own, "-xc++-header", _HEADER)
    text = (NATIVE / _HEADER).read_text()
    key = digest_of(
        "header",
        toolchain.installation,
        native_digest(_HEADER, "lean/ATen/*", "lean/torch/**/*"),
        own,
        processor_for(own),
    )
    step = job.shared(key, script, {_HEADER: text}, [_HEADER, f"{_HEADER}.gch"])
    return step.folder / _HEADER if step.ok else NATIVE / _HEADER


def binding_library(job: BuildJob) -> Path:
    """It names torch's libraries as its own dependencies, which spares each extension the slow link with them."""
    toolchain, name = job.toolchain, f"lib{BINDING}.so"
    script = command(
        *(toolchain.cxx, toolchain.standard, "-O1", "-fPIC", "-shared", "-s", f"-I{NATIVE}"),
        *(*toolchain.system_includes(False), NATIVE / "binding.cpp", "-o", name, f"-Wl,-soname,{name}"),
        *("-Wl,--no-as-needed", *toolchain.libraries(False)),
    )
    step = job.shared(digest_of("binding library", toolchain.digest, native_digest("**/binding.*")), script, {}, [name])
    if not step.ok:
        first = next((line for line in step.log.splitlines() if "error" in line), "")
        raise NeedsStock(f"our binding library does not compile with this torch: {first[-200:]}")
    return step.artifact(name)


def prepare(job: BuildJob, cuda: bool) -> None:
    """Builds the binding library, the vocabulary, and precompiled headers for the commonest flags: none, and `-O3`."""
    standard = job.toolchain.standard
    with ThreadPoolExecutor(2) as pool:
        tasks = [
            pool.submit(binding_library, job),
            pool.submit(stock_vocabulary, job, cuda),
            pool.submit(precompiled_header, job, [standard]),
            pool.submit(precompiled_header, job, [standard, "-O3"]),
        ]
    for task in tasks:
        # Builds will meet the same fault, and report it.
        if (error := task.exception()) and not isinstance(error, NeedsStock):
            raise error
