"""The worker's part in one attempt's builds: it answers a runner's requests, and keeps the true record of them."""

import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from kernelloop.errors import Cancelled

from ..compile.builder import Builder, BuildOutcome
from ..compile.diagnostics import explain
from ..compile.request import BuildReply, BuildRequest
from ..devices.locks import DeviceLock
from ..verdict import BuildReport, Notice, Verdict

_MOST_BUILDS = 32


class AttemptBuilds:
    def __init__(
        self,
        builder: Builder,
        folder: Path,
        lock: DeviceLock,
        arch: str | None,
        mode: Literal["fast", "stock"],
        cancel: threading.Event,
    ) -> None:
        self.folder = folder
        self.seconds = 0.0
        self._builder = builder
        self._lock = lock
        self._arch = arch
        self._mode: Literal["fast", "stock"] = mode
        self._cancel = cancel
        self._done: dict[str, tuple[BuildRequest, BuildOutcome]] = {}

    @property
    def reports(self) -> list[BuildReport]:
        return [outcome.report for _, outcome in self._done.values()]

    @property
    def any_failed(self) -> bool:
        return not all(report.ok for report in self.reports)

    @property
    def built_cuda(self) -> bool:
        return any(report.ok and report.cuda for report in self.reports)

    def answer(self, text: Any, readable: Path) -> dict[str, str]:
        """The library is put under `readable`, a folder that the runner may read."""
        reply = self._reply(str(text))
        if reply.ok:
            delivered = readable / Path(reply.folder).name
            if not delivered.exists():
                shutil.copytree(reply.folder, delivered, copy_function=os.link)
            reply = reply.model_copy(update={"folder": str(delivered)})
        return {"reply": reply.model_dump_json()}

    def _reply(self, text: str) -> BuildReply:
        if text not in self._done:
            try:
                request = BuildRequest.model_validate_json(text)
            except ValidationError as error:
                return BuildReply(ok=False, message=f"This cannot be built: {error.errors()[0]['msg']}")
            if len(self._done) >= _MOST_BUILDS:
                return BuildReply(ok=False, message=f"A candidate may build {_MOST_BUILDS} extensions at most.")
            start = time.monotonic()
            outcome = self._builder.build(
                request,
                into=self.folder,
                arch=self._arch,
                mode=self._mode,
                cancel=self._cancel,
                on_compile=self._lock.compiling,
            )
            self.seconds += time.monotonic() - start
            if self._cancel.is_set():
                raise Cancelled
            self._done[text] = (request, outcome)
        return self._done[text][1].reply

    def compile_error(self, source: str) -> Verdict:
        """For the last build that failed."""
        request, outcome = [pair for pair in self._done.values() if not pair[1].report.ok][-1]
        feedback, diagnostics = explain(outcome.log, request, source)
        return Verdict(status="compile_error", code="compile_error", feedback=feedback, diagnostics=diagnostics)

    def swallowed_failure(self, source: str) -> Notice:
        message = f"A build failed, and the candidate went on without it.\n{self.compile_error(source).feedback}"
        return Notice(code="build_failed", message=message)
