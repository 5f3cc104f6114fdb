"""The records of runs, straight from the database, with one caller's rights."""

import contextlib
import dataclasses
import hashlib
import time
from typing import Any

from sqlalchemy import Connection, Row, select

from kernelloop.errors import NotFound, Refused

from ...agent.ledger import Entry, Outcome, Proposal, Reservation
from ...agent.settings import RunSettings
from ...sandbox.options import Options, resolve_options
from ..records.attempts import AttemptSummary, Submission
from ..records.common import Caller, Page
from ..records.placement import find_place
from ..records.runs import Run
from ..store import attempts, problems, results, runs
from ..store.db import schema
from ..store.intake import NewAttempt, variant
from .core import Service, require, require_use

_TOUCH_SECONDS = runs.SILENT_SECONDS / 4
_ABANDONED = Outcome(ending="stopped", message="The run was stopped after its loop had gone silent.")


class DirectRuns:
    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._database = service.database
        self._caller = caller

    def create(
        self,
        problem: str,
        settings: RunSettings,
        hardware: str | None = None,
        *,
        hosted: bool = False,
        key: str | None = None,
    ) -> Run:
        """Only records it. `RunHost.start` is what makes a hosted run go."""
        require(self._caller, "submit", "start a run")
        model, resolved = self._hardware(settings, hardware), self._resolved(problem, settings)

        def act(connection: Connection) -> str:
            stored = problems.find_stored(connection, problem)
            require_use(connection, self._caller, stored)
            return runs.add(connection, stored.id, resolved, model, self._caller.name, hosted)

        return self.get(self._service.once(self._caller, key, [problem, settings, hardware, hosted], act))

    def get(self, run_id: str) -> Run:
        with self._database.read() as connection:
            return runs.get(connection, run_id)

    def page(
        self,
        cursor: str | None = None,
        limit: int = 50,
        *,
        problem_digest: str | None = None,
        mine: bool = False,
        done: bool | None = None,
    ) -> Page[Run]:
        submitter = self._caller.name if mine else None
        with self._database.read() as connection:
            return runs.page(connection, cursor, limit, problem_digest=problem_digest, submitter=submitter, done=done)

    def stop(self, run_id: str) -> Run:
        """Ask its loop to stop. Where there is no loop to ask, the run ends here."""
        ended: list[str] = []
        with self._database.write() as connection:
            run = self._own(connection, run_id)
            runs.request_stop(connection, run_id)
            if run.outcome is None and not run.hosted and runs.is_silent(run):
                runs.finish(connection, run_id, _ABANDONED)
                members = select(schema.attempts.c.id).where(schema.attempts.c.run == run_id)
                ended = results.cancel(connection, schema.jobs.c.id.in_(members))
        self._service.announce(ended)
        return self.get(run_id)

    def reopen(self, run_id: str, settings: RunSettings | None, *, hosted: bool = False) -> Run:
        with self._database.read() as connection:
            run = self._own(connection, run_id)
        if run.hosted and run.outcome is None and not runs.is_silent(run):
            raise Refused(f"Run {run_id} is still going in the server. Stop it first.", "run_is_live", 409)
        # Its earlier times are worth nothing on other hardware.
        self._hardware(settings or RunSettings.model_validate_json(run.settings), run.hardware)
        settings = settings and self._resolved(run.problem_id, settings)
        with self._database.write() as connection:
            runs.reopen(connection, run_id, settings, hosted=hosted)
        return self.get(run_id)

    def entries(self, run_id: str, after: int = 0, limit: int = 100) -> list[Entry]:
        with self._database.read() as connection:
            runs.header(connection, run_id)
            return runs.entries(connection, run_id, after, limit)

    def save(self, run_id: str, proposal: Proposal) -> None:
        counts = (proposal.number - 1, proposal.input_tokens, proposal.output_tokens, proposal.cost or 0)
        if not all(0 <= count < 2**31 - 1 for count in (*counts, proposal.seconds)):
            raise Refused("A proposal's number, tokens, cost or time is out of range.", "bad_proposal")
        if proposal.parent is not None and not (proposal.parent.isascii() and proposal.parent.isalnum()):
            raise Refused("A proposal's parent is the id of an attempt.", "bad_proposal")
        with self._database.write() as connection:
            self._own(connection, run_id)
            runs.save(connection, run_id, proposal)

    def reserve(self, run_id: str, reservation: Reservation) -> None:
        with self._database.write() as connection:
            self._own(connection, run_id)
            runs.reserve(connection, run_id, reservation)

    def submit(self, run_id: str, number: int, options: Options) -> str:
        with self._database.read() as connection:
            run = self._own(connection, run_id)
            proposal, _ = runs.proposal(connection, run_id, number)
            parent = self._parent(connection, proposal)
        if proposal.source is None:
            raise Refused(f"Proposal {number} holds no candidate.", "no_source", 409)
        submission = Submission(
            problem=run.problem_id,
            source=proposal.source,
            options=options,
            parent=parent and parent.id,
            hardware=run.hardware,
        )
        new = dataclasses.replace(self._service.accept(submission), run=run_id)
        digest = hashlib.sha256(new.submission.source.encode()).hexdigest()
        if proposal.origin == "confirmation" and parent and _repeats(parent, new, digest):
            new = dataclasses.replace(new, verifies=parent.id)
        with self._database.write() as connection:
            _, attempt_id = runs.proposal(connection, run_id, number, lock=True)
            if attempt_id is None or attempts.summary(connection, attempt_id).status == "infra_error":
                attempt_id = self._service.enqueue(connection, [new], self._caller)[0].id
                runs.link(connection, run_id, number, attempt_id)
        self._service.worker.wake()
        return attempt_id

    def heartbeat(self, run_id: str) -> bool:
        with self._database.read() as connection:
            run = self._own(connection, run_id)
        if run.seen_at < time.time() - _TOUCH_SECONDS:
            with self._database.write() as connection:
                runs.touch(connection, run_id)
        return run.stop_requested

    def finish(self, run_id: str, outcome: Outcome) -> None:
        with self._database.write() as connection:
            self._own(connection, run_id)
            runs.finish(connection, run_id, outcome)
        self._service.changes.announce(run_id)

    def _own(self, connection: Connection, run_id: str) -> Row[Any]:
        run = runs.header(connection, run_id)
        require(self._caller, "admin", "change another token's run", unless_by=run.submitter)
        return run

    def _resolved(self, reference: str, settings: RunSettings) -> RunSettings:
        with self._database.read() as connection:
            problem = problems.find(connection, reference)
        options = resolve_options(self._service.problem_text(problem.id), settings.start_from or "", settings.options)
        return settings.model_copy(update={"options": options})

    def _hardware(self, settings: RunSettings, wanted: str | None) -> str:
        return find_place(self._service.worker.devices(), settings.options.device, wanted, pin=True).hardware or ""

    @staticmethod
    def _parent(connection: Connection, proposal: Proposal) -> AttemptSummary | None:
        """None also where it has been pruned."""
        with contextlib.suppress(NotFound):
            return attempts.summary(connection, proposal.parent) if proposal.parent else None
        return None


def _repeats(parent: AttemptSummary, new: NewAttempt, digest: str) -> bool:
    """Whether it really measures its parent again. Evidence must not rest on what a client calls a proposal."""
    options = new.submission.options
    same = (parent.digest, parent.problem_id, parent.variant) == (digest, new.problem.id, variant(options))
    return same and parent.run == new.run and options.seed is None and options.stop_after is None
