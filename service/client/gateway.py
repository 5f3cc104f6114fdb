"""The typed Python client of a server.

with Client("https://kernels.example.com", token) as client:
    verdict = client.judge("gibbs", source).verdict
"""

import base64
import math
import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kernelloop.errors import NotFound

from ...agent.ledger import Memory, Winner
from ...problems.blobs import Blob, FileSet
from ...problems.spec import Problem
from ...sandbox.options import Options, Rank
from ...sandbox.verdict import ProblemReport
from ..gateway import Gateway, OnStage, ProblemRef
from ..records.attempts import Attempt, AttemptFilter, AttemptSummary, Batch, Submission
from ..records.common import Caller, DeviceState, Page
from ..records.ids import problem_id
from ..records.problems import Audit, Deleted, ProblemDetail, ProblemSummary, StoredBlob, refuse_data
from .transport import Transport, segment

if TYPE_CHECKING:
    from .runs import RemoteRuns
    from .studies import RemoteStudies

_LONG_POLL_SECONDS = 30.0
_STORED_SECONDS = 5.0
"""How long a problem is taken to be still on the server. Someone may delete it."""


class Client(Gateway):
    def __init__(self, url: str | None = None, token: str | None = None, *, patience: float = 60.0) -> None:
        """Unset, `url` and `token` come from `KERNELLOOP_URL` and `KERNELLOOP_TOKEN`, or from this machine's server.

        A request that fails for a passing reason is sent again for up to `patience` seconds. None is done twice.
        """
        self._http = Transport(url, token, patience)
        self.url = self._http.url
        self._stored: dict[str, float] = {}

    @property
    def runs(self) -> "RemoteRuns":
        from .runs import RemoteRuns

        return RemoteRuns(self._http)

    @property
    def studies(self) -> "RemoteStudies":
        from .studies import RemoteStudies

        return RemoteStudies(self._http)

    def enqueue(self, submission: Submission, key: str | None = None) -> AttemptSummary:
        body = submission.model_dump(exclude_unset=True)
        return self._http.post(AttemptSummary, "/v1/attempts", body, key=key or secrets.token_hex(16))

    def get(self, attempt_id: str, *, source: bool = False) -> Attempt:
        return self._http.get(Attempt, f"/v1/attempts/{segment(attempt_id)}", include="source" if source else None)

    def wait(self, attempt_id: str, timeout: float | None = None, *, on_stage: OnStage | None = None) -> Attempt:
        deadline, shown = _deadline(timeout), "none"
        while True:
            path = f"/v1/attempts/{segment(attempt_id)}"
            attempt = self._http.get(Attempt, path, wait=_next_poll(deadline), stage=shown if on_stage else None)
            if on_stage and attempt.stage and attempt.stage != shown:
                on_stage(attempt.stage)
            shown = attempt.stage or "none"
            if attempt.state == "done" or time.monotonic() >= deadline:
                return attempt

    def cancel(self, attempt_id: str) -> Attempt:
        return self._http.post(Attempt, f"/v1/attempts/{segment(attempt_id)}/cancel")

    def attempts(
        self, where: AttemptFilter | None = None, *, cursor: str | None = None, limit: int = 50
    ) -> Page[AttemptSummary]:
        filters = (where or AttemptFilter()).model_dump(exclude_defaults=True)
        return self._http.get(Page[AttemptSummary], "/v1/attempts", cursor=cursor, limit=limit, **filters)

    def leaderboard(self, problem: ProblemRef, *, limit: int = 10, rank: Rank = "call") -> list[AttemptSummary]:
        page = self._http.get(
            Page[AttemptSummary], "/v1/leaderboard", problem=self.problem_id(problem), limit=limit, rank=rank
        )
        return page.items

    def verify(self, attempt_id: str) -> AttemptSummary:
        return self._http.post(AttemptSummary, f"/v1/attempts/{segment(attempt_id)}/verify", key=secrets.token_hex(16))

    def submit_batch(self, submissions: Sequence[Submission], *, key: str | None = None) -> Batch:
        body = {"attempts": [submission.model_dump(exclude_unset=True) for submission in submissions]}
        return self._http.post(Batch, "/v1/batches", body, key=key or secrets.token_hex(16))

    def wait_batch(self, batch_id: str, timeout: float | None = None) -> Batch:
        deadline = _deadline(timeout)
        while True:
            batch = self._http.get(Batch, f"/v1/batches/{segment(batch_id)}", wait=_next_poll(deadline))
            if batch.state == "done" or time.monotonic() >= deadline:
                return batch

    def cancel_batch(self, batch_id: str) -> Batch:
        return self._http.post(Batch, f"/v1/batches/{segment(batch_id)}/cancel")

    def add_problem(self, problem: Problem, *, register: bool = True, share: bool = False) -> ProblemSummary:
        files = {path: base64.b64encode(content).decode() for path, content in problem.sources.items()}
        body = {"name": problem.name, "files": files, "format": problem.format, "entry": problem.entry}
        while True:
            blobs = {path: self._upload(blob).digest for path, blob in problem.data.items()}
            try:
                return self._http.post(
                    ProblemSummary, "/v1/problems", body | {"blobs": blobs}, claim_name=register, share=share
                )
            except NotFound as error:
                if error.code != "unknown_blob":  # Which a deletion may have freed since.
                    raise

    def delete_problem(self, reference: str, *, dry_run: bool = False) -> Deleted:
        self._stored.clear()
        return self._http.delete(Deleted, f"/v1/problems/{segment(reference)}", dry_run=dry_run)

    def delete_study(self, study_id: str, *, dry_run: bool = False) -> Deleted:
        self._stored.clear()
        return self._http.delete(Deleted, f"/v1/workloads/{segment(study_id)}", dry_run=dry_run)

    def problem(self, reference: str) -> Problem:
        found = self._http.get(ProblemDetail, f"/v1/problems/{segment(reference)}", include="sources")
        files = FileSet({path: base64.b64decode(content) for path, content in (found.files or {}).items()})
        files |= {path: self._remote(found, blob) for path, blob in found.blobs.items()}
        return Problem(name=found.name, format=found.format, entry=found.entry, files=files)

    def problems(self) -> list[ProblemSummary]:
        found: list[ProblemSummary] = []
        cursor = None
        while True:
            page = self._http.get(Page[ProblemSummary], "/v1/problems", cursor=cursor, limit=1000)
            found += page.items
            if (cursor := page.next) is None:
                return found

    def describe(
        self, problem: ProblemRef, options: Options | None = None, hardware: str | None = None
    ) -> ProblemReport:
        settings = (options or Options()).model_dump(exclude_defaults=True)
        body = {"problem": self.problem_id(problem), "options": settings, "hardware": hardware}
        audit = self._http.post(Audit, "/v1/audits", body)
        while audit.report is None:
            audit = self._http.get(Audit, f"/v1/audits/{audit.id}", wait=_LONG_POLL_SECONDS)
        return audit.report

    def memory(self, problem: ProblemRef, device_kind: str) -> Memory:
        return self._http.get(Memory, "/v1/memory", problem=self.problem_id(problem), device=device_kind)

    def winners_by_structure(self, structures: Sequence[str], device_kind: str) -> list[Winner]:
        return self._http.get(Page[Winner], "/v1/memory/winners", structure=[*structures], device=device_kind).items

    def whoami(self) -> Caller:
        return self._http.get(Caller, "/v1/whoami")

    def devices(self) -> list[DeviceState]:
        return self._http.get(Page[DeviceState], "/v1/devices").items

    def close(self) -> None:
        self._http.close()

    def _store_problem(self, problem: Problem) -> str:
        reference = problem_id(problem)
        if self._stored.get(reference, 0.0) < time.monotonic():
            try:
                is_stored = self._http.get(ProblemDetail, f"/v1/problems/{reference}").may_use
            except NotFound:
                is_stored = False
            if not is_stored:
                self.add_problem(problem, register=False)
            self._stored[reference] = time.monotonic() + _STORED_SECONDS
        return reference

    def _upload(self, blob: Blob) -> StoredBlob:
        try:
            return self._http.post(StoredBlob, f"/v1/blobs/{blob.digest}/claim")
        except NotFound:
            return self._http.put(StoredBlob, f"/v1/blobs/{blob.digest}", blob)

    def _remote(self, problem: ProblemDetail, blob: StoredBlob) -> Blob:
        download = partial(self._http.download, f"/v1/blobs/{blob.digest}")
        return Blob(download if problem.may_use else partial(refuse_data, problem.name), blob.size, blob.digest)


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + (math.inf if timeout is None else timeout)


def _next_poll(deadline: float) -> float:
    return max(0.0, min(deadline - time.monotonic(), _LONG_POLL_SECONDS))
