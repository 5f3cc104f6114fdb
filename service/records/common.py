"""What requests and replies of every kind share."""

from typing import Generic, Literal, TypeVar

from kernelloop.record import Record

T = TypeVar("T")
State = Literal["queued", "running", "done"]
Role = Literal["read", "submit", "admin"]


class Page(Record, Generic[T]):
    items: list[T]
    next: str | None = None
    """Pass it as `cursor` for the next page. Unset on the last one."""


class DeviceState(Record):
    node: str
    name: str
    """`cpu` or `cuda:N`."""
    kind: Literal["cpu", "cuda"]
    hardware: str
    arch: str | None = None
    memory_bytes: int | None = None
    fault: str | None = None
    """Why it is out of service."""


class QueueState(Record):
    queued: int
    running: int


class Caller(Record):
    """Whose token a request carries."""

    name: str
    role: Role

    def may(self, needed: Role) -> bool:
        order = ("read", "submit", "admin")
        return order.index(self.role) >= order.index(needed)


OWNER = Caller(name="owner", role="admin")
