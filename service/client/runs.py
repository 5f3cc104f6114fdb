"""The records of runs, over REST."""

import secrets

from ...agent.ledger import Entry, Outcome, Proposal, Reservation
from ...agent.settings import RunSettings
from ...sandbox.options import Options
from ..records.attempts import AttemptSummary
from ..records.common import Page
from ..records.runs import Pulse, Run
from .transport import Transport, segment


class RemoteRuns:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def create(self, problem: str, settings: RunSettings, hardware: str | None = None, *, hosted: bool = False) -> Run:
        """With `hosted`, the server runs the loop, with its own model key."""
        body = settings.model_dump(exclude_unset=True) | {"problem": problem, "hardware": hardware, "hosted": hosted}
        return self._http.post(Run, "/v1/runs", body, key=secrets.token_hex(16))

    def get(self, run_id: str) -> Run:
        return self._http.get(Run, _path(run_id))

    def page(
        self,
        cursor: str | None = None,
        limit: int = 50,
        *,
        problem_digest: str | None = None,
        mine: bool = False,
        done: bool | None = None,
    ) -> Page[Run]:
        filters = {"problem_digest": problem_digest, "mine": mine, "done": done}
        return self._http.get(Page[Run], "/v1/runs", cursor=cursor, limit=limit, **filters)

    def stop(self, run_id: str) -> Run:
        return self._http.post(Run, _path(run_id, "/stop"))

    def reopen(self, run_id: str, settings: RunSettings | None) -> Run:
        return self._http.post(
            Run, _path(run_id, "/reopen"), {"settings": settings and settings.model_dump(exclude_unset=True)}
        )

    def entries(self, run_id: str, after: int = 0, limit: int = 100) -> list[Entry]:
        return self._http.get(Page[Entry], _path(run_id, "/proposals"), cursor=after, limit=limit).items

    def save(self, run_id: str, proposal: Proposal) -> None:
        self._http.post(Pulse, _path(run_id, "/proposals"), proposal.model_dump())

    def reserve(self, run_id: str, reservation: Reservation) -> None:
        self._http.post(Pulse, _path(run_id, "/reservations"), reservation.model_dump())

    def submit(self, run_id: str, number: int, options: Options) -> str:
        return self._http.post(
            AttemptSummary, _path(run_id, f"/proposals/{number}/attempt"), options.model_dump(exclude_unset=True)
        ).id

    def heartbeat(self, run_id: str) -> bool:
        return self._http.post(Pulse, _path(run_id, "/heartbeat")).stop_requested

    def finish(self, run_id: str, outcome: Outcome) -> None:
        self._http.post(Run, _path(run_id, "/finish"), outcome.model_dump())


def _path(run_id: str, rest: str = "") -> str:
    return f"/v1/runs/{segment(run_id)}{rest}"
