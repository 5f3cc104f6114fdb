"""Submissions that arrive while a transaction is being written share the next one, and so its wait for the disk."""

import asyncio
import contextlib
from typing import NamedTuple

from fastapi.concurrency import run_in_threadpool

from kernelloop.errors import Refused, Unavailable

from ..app.core import Service, request_digest, require
from ..app.direct import DirectGateway
from ..records.attempts import AttemptSummary, Submission
from ..records.common import Caller
from ..records.problems import ProblemSummary
from ..store import intake

_LARGEST_GROUP = 200


class _Sent(NamedTuple):
    caller: Caller
    submission: Submission
    key: str | None
    reply: asyncio.Future[AttemptSummary]


class GroupedIntake:
    """Lives on the event loop. Each caller gets just what it would have got alone, and only after the commit."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._waiting: list[_Sent] = []
        self._writer: asyncio.Task[None] | None = None

    async def submit(self, caller: Caller, submission: Submission, key: str | None) -> AttemptSummary:
        require(caller, "submit", "submit attempts")
        sent = _Sent(caller, submission, key, asyncio.get_running_loop().create_future())
        self._waiting.append(sent)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return await sent.reply

    async def _write_all(self) -> None:
        while group := self._waiting[:_LARGEST_GROUP]:
            del self._waiting[: len(group)]
            for sent, result in zip(group, await run_in_threadpool(self._store, group), strict=True):
                with contextlib.suppress(asyncio.InvalidStateError):  # Its request has been cancelled.
                    sent.reply.set_exception(result) if isinstance(result, Exception) else sent.reply.set_result(result)

    def _store(self, group: list[_Sent]) -> list[AttemptSummary | Exception]:
        try:
            return list(self._store_together(group))
        except Unavailable as error:
            return [Unavailable(str(error), error.code) for _ in group]
        except Exception:
            # One of them is refused, or was sent before. Only alone does each get its own answer.
            return [self._store_alone(sent) for sent in group]

    def _store_together(self, group: list[_Sent]) -> list[AttemptSummary]:
        service, found, stored = self._service, dict[str, ProblemSummary](), dict[int, AttemptSummary]()
        new = [service.accept(sent.submission, found) for sent in group]
        with service.database.write() as connection:
            for caller in {sent.caller.name: sent.caller for sent in group}.values():
                places = [place for place, sent in enumerate(group) if sent.caller.name == caller.name]
                stored |= zip(places, service.enqueue(connection, [new[at] for at in places], caller), strict=True)
            keys = [
                intake.KeyUse(sent.caller.name, sent.key, request_digest(sent.submission), stored[place].id)
                for place, sent in enumerate(group)
                if sent.key is not None
            ]
            if not intake.remember(connection, keys):
                raise Refused("An idempotency key has been used before.", "key_reused")
        service.worker.wake()
        return [stored[place] for place in range(len(group))]

    def _store_alone(self, sent: _Sent) -> AttemptSummary | Exception:
        try:
            return DirectGateway(self._service, sent.caller).enqueue(sent.submission, sent.key)
        except Exception as error:
            return error
