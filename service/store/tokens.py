"""Access tokens. Only their hashes are kept; a token is 256 random bits, so a fast hash is enough."""

import hashlib
import re
import secrets
import time
from datetime import datetime

from sqlalchemy import Connection, bindparam, select, update

from kernelloop.errors import NotFound, Refused

from ..records.common import OWNER, Caller, Role
from .db.database import insert_new
from .db.schema import tokens

TRUSTED_SECONDS = 0.5
"""How long a server goes on trusting a token before it looks it up again."""
_LIVE = select(tokens.c.name, tokens.c.role).where(tokens.c.digest == bindparam("of"), tokens.c.revoked_at.is_(None))


class TokenInfo(Caller):
    created_at: datetime
    revoked_at: datetime | None


def new_token() -> str:
    return f"kl_{secrets.token_urlsafe(32)}"


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def create(connection: Connection, name: str, role: Role) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", name, re.ASCII):
        raise Refused("A token's name is 1 to 64 letters, digits and any of . _ @ -", "bad_name")
    token = new_token()
    row = {"name": name, "role": role, "digest": token_digest(token), "created_at": time.time()}
    if name == OWNER.name or connection.scalar(insert_new(connection, tokens).returning(tokens.c.name), row) is None:
        raise Refused(f"The name {name} is taken. Attempts carry their token's name, so none is reused.", "name_taken")
    return token


def revoke(connection: Connection, name: str) -> None:
    live = update(tokens).where(tokens.c.name == name, tokens.c.revoked_at.is_(None))
    if not connection.execute(live.values(revoked_at=time.time())).rowcount:
        raise NotFound(f"There is no live token named {name}. `kernelloop tokens list` shows them.", "unknown_token")


def listed(connection: Connection) -> list[TokenInfo]:
    return [TokenInfo(**row._asdict()) for row in connection.execute(select(tokens).order_by(tokens.c.name))]


def named(connection: Connection, name: str) -> Caller:
    """Who work that was submitted under this name goes on as, even once the token is revoked."""
    role = connection.scalar(select(tokens.c.role).filter_by(name=name))
    return OWNER if name == OWNER.name else Caller(name=name, role=role or "submit")


def was_revoked(connection: Connection, token: str) -> bool:
    return connection.scalar(select(tokens.c.revoked_at).filter_by(digest=token_digest(token))) is not None


def holder(connection: Connection, token: str) -> Caller | None:
    row = connection.execute(_LIVE, {"of": token_digest(token)}).first()
    return Caller(name=row.name, role=row.role) if row else None
