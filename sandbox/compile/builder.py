"""Builds what a runner asks for: from the cache, by the fast path, or with torch's own code."""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from kernelloop.errors import InfraError
from kernelloop.record import Record
from kernelloop.settings import CACHE_VARIABLE

from ..machine_faults import DiskFull, has_room, tells_of_full_disk
from ..verdict import BuildReport
from .cache import build_cache, link_or_copy
from .fast.build import build_fast
from .fast.support import prepare
from .request import BuildReply, BuildRequest
from .resources import assembler_notes, kernel_resources, without_resources
from .stock import build_stock
from .toolchain.compilers import Toolchain, digest_files, digest_of, find_toolchain, native_digest, public_headers
from .toolchain.flags import read_flags
from .toolchain.job import BuildJob, Interrupted
from .toolchain.plan import BuildPlan, Built, NeedsStock
from .toolchain.targets import DEFAULT_ARCH, choose_targets, pin_native, unknown_to_torch, wrong_gpu

Mode = Literal["fast", "stock"]
_RESULT = "result.json"
_MESSAGE_CHARACTERS = 20_000


@dataclass(frozen=True)
class BuildOutcome:
    reply: BuildReply
    report: BuildReport
    log: str
    """The compilers' output, for `diagnostics.explain`."""


class _Result(Record):
    ok: bool
    path: str
    reason: str | None = None
    log: str
    key: str | None = None


class Builder:
    """Builds extensions. It is thread-safe, and safe beside other processes that use the same cache."""

    def __init__(self, cache: Path) -> None:
        self.cache = build_cache(cache)

    @cached_property
    def _toolchain(self) -> Toolchain:
        return find_toolchain()

    @cached_property
    def _version(self) -> str:
        return digest_of(digest_files(Path(__file__).parent.rglob("*.py")), native_digest("**/*"), public_headers())

    def warm_up(self, cuda: bool) -> None:
        """Prepares what every build needs, once for each toolchain. Raises `InfraError`."""
        if cuda:
            self._toolchain.require_cuda()
        with self.cache.workspace() as folder:
            prepare(BuildJob(self._toolchain, self.cache, folder), cuda)

    def build(
        self,
        request: BuildRequest,
        *,
        into: Path,
        arch: str | None,
        mode: Mode = "fast",
        cancel: threading.Event | None = None,
        on_compile: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> BuildOutcome:
        """Puts the library in a new subfolder of `into`. `arch` is such as `9.0`, or None where there is no GPU.

        `on_compile` is entered around real compiling, and not for a result from the cache.
        Raises `InfraError` when the fault is the machine's.
        """
        started = time.monotonic()
        if request.uses_cuda:
            self._toolchain.require_cuda()
        try:
            with self.cache.workspace() as folder:
                job = BuildJob(self._toolchain, self.cache, folder, cancel)
                artifacts = job.new_folder()
                result, cached = self._obtain(job, request, arch, mode, artifacts, on_compile)
                delivered = _deliver(artifacts, into) if result.ok else ""
        except Interrupted as stop:
            result, cached, delivered = _Result(ok=False, path="none", log=str(stop)), False, ""
        except OSError as error:
            if tells_of_full_disk(str(error)):
                raise DiskFull("TMPDIR" if has_room(self.cache.root) else CACHE_VARIABLE) from error
            raise InfraError(f"The build could not use its files: {error}", "build_files") from error
        log = without_resources(result.log)
        message = "" if result.ok else f"Error building extension '{request.name}':\n{log[:_MESSAGE_CHARACTERS]}"
        report = BuildReport(
            **result.model_dump(exclude={"log"}),
            name=request.name,
            cuda=request.uses_cuda,
            cached=cached,
            seconds=time.monotonic() - started,
            kernels=kernel_resources(result.log, arch or DEFAULT_ARCH) if result.ok else [],
            notes=assembler_notes(result.log) if result.ok else [],
        )
        return BuildOutcome(BuildReply(ok=result.ok, message=message, folder=delivered), report, log)

    def _obtain(
        self,
        job: BuildJob,
        request: BuildRequest,
        arch: str | None,
        mode: Mode,
        artifacts: Path,
        on_compile: Callable[[], AbstractContextManager[object]],
    ) -> tuple[_Result, bool]:
        """Fills `artifacts`. Also returns whether they came from the cache."""
        request = pin_native(request, arch or DEFAULT_ARCH)
        targets = choose_targets(request, (request.uses_cuda and arch) or DEFAULT_ARCH)
        plan = BuildPlan(request, read_flags(request, job.toolchain), targets)
        fault = unknown_to_torch(request, targets, job.toolchain) or (arch and wrong_gpu(request, targets, arch))
        if request.uses_cuda and fault:
            return _Result(ok=False, path="none", log=fault), False
        key = digest_of(
            job.toolchain.digest, job.added_headers, self._version, request, targets, plan.flags.machine, mode
        )
        if plan.flags.cacheable and self.cache.fetch(key, artifacts):
            return _Result.model_validate_json((artifacts / _RESULT).read_bytes()), True
        with on_compile():
            built = _compile(job, plan, mode)
        for library in built.libraries:
            link_or_copy(library, artifacts / library.name)
        # A file that is missing today may be installed tomorrow.
        lasting = built.libraries or not re.search("No such file or directory|cannot find -l", built.log)
        own_key = key if plan.flags.cacheable and lasting else None
        result = _Result(ok=bool(built.libraries), path=built.path, reason=built.reason, log=built.log, key=own_key)
        if own_key:
            (artifacts / _RESULT).write_text(result.model_dump_json(), encoding="utf-8")
            self.cache.publish(key, list(artifacts.iterdir()))
        return result, False


def _compile(job: BuildJob, plan: BuildPlan, mode: Mode) -> Built:
    if mode == "stock":
        return build_stock(job, plan, "asked for")
    try:
        return build_fast(job, plan)
    except NeedsStock as doubt:
        return build_stock(job, plan, str(doubt))


def _deliver(artifacts: Path, into: Path) -> str:
    """Copies the libraries to the runner's folder. It never links them: a runner must share no file with the cache."""
    folder = Path(tempfile.mkdtemp(dir=into))
    for library in artifacts.glob("*.so"):
        shutil.copyfile(library, folder / library.name)
        (folder / library.name).chmod(0o555)
    folder.chmod(0o755)
    return str(folder)
