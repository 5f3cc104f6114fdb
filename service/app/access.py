"""Who a token belongs to, and how often they may call."""

import math
import time
from collections.abc import Iterable

from kernelloop import settings
from kernelloop.errors import Refused

from ..records.common import OWNER, Caller
from ..store import tokens
from ..store.db.database import Database

REQUESTS_PER_SECOND = 1000.0


class Access:
    def __init__(self, database: Database, owner_tokens: Iterable[str], rate: float = REQUESTS_PER_SECOND) -> None:
        self._database = database
        self._known = {tokens.token_digest(token): (OWNER, math.inf) for token in owner_tokens}
        self._rate = rate
        self._allowances: dict[str, tuple[float, float]] = {}

    def recall(self, token: str) -> Caller | None:
        """Its holder, if that is known without asking the database."""
        caller, until = self._known.get(tokens.token_digest(token), (None, 0.0))
        return caller if time.monotonic() < until else None

    def authenticate(self, token: str) -> Caller | None:
        if caller := self.recall(token):
            return caller
        until = time.monotonic() + tokens.TRUSTED_SECONDS
        with self._database.read() as connection:
            caller = tokens.holder(connection, token)
        if caller is not None:
            self._known[tokens.token_digest(token)] = (caller, until)
        return caller

    def charge(self, caller: Caller) -> None:
        """Count one request. A token may use up two seconds' worth at once."""
        now, burst = time.monotonic(), max(2 * self._rate, 1)
        allowance, then = self._allowances.get(caller.name, (burst, now))
        allowance = min(burst, allowance + (now - then) * self._rate)
        if allowance < 1:
            message = f"A token may make {self._rate:g} requests a second."
            raise Refused(message, "rate_limited", 429, math.ceil((1 - allowance) / self._rate))
        self._allowances[caller.name] = (allowance - 1, now)


def owner_token() -> str:
    """`KERNELLOOP_TOKEN`, which is never written down, or else one that is made once and kept for its user alone."""
    if given := settings.token():
        return given
    path = settings.home_folder() / "owner.token"
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(tokens.new_token() + "\n")
    return path.read_text().strip()
