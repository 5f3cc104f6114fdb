"""Who a token belongs to, and how often they may call."""

import math
import os
import time
from collections.abc import Iterable

from ..sandbox.folders import home_folder
from .errors import Refused
from .records import OWNER, Caller
from .store import tokens
from .store.database import Database

REQUESTS_PER_SECOND = 1000.0


class Access:
    def __init__(self, database: Database, owner_tokens: Iterable[str], rate: float = REQUESTS_PER_SECOND) -> None:
        self._database = database
        self._owner_digests = set(map(tokens.token_digest, owner_tokens))
        self._rate = rate
        self._allowances: dict[str, tuple[float, float]] = {}

    def is_owner(self, token: str) -> bool:
        return tokens.token_digest(token) in self._owner_digests

    def authenticate(self, token: str) -> Caller | None:
        """Nothing is cached, so a revoked token stops working at once."""
        if self.is_owner(token):
            return OWNER
        with self._database.read() as connection:
            return tokens.holder(connection, token)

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
    if given := os.environ.get("KERNELLOOP_TOKEN", "").strip():
        return given
    path = home_folder() / "owner.token"
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(tokens.new_token() + "\n")
    return path.read_text().strip()
