"""Which workers are alive, and the devices that they have."""

import time
from collections.abc import Collection

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, insert, select, update

from ..records.common import DeviceState
from .db.schema import workers
from .queue import LEASE_SECONDS, SHARED_POOL

_DEVICES = TypeAdapter(list[DeviceState])


def report(connection: Connection, worker: str, pool: str, devices: list[DeviceState]) -> None:
    values = {"pool": pool, "seen_at": time.time(), "devices": _DEVICES.dump_json(devices).decode()}
    if not connection.execute(update(workers).filter_by(id=worker).values(values)).rowcount:
        connection.execute(insert(workers).values(id=worker, **values))


def shared_devices(connection: Connection) -> list[DeviceState]:
    """Those of every live server on this database."""
    live = select(workers.c.devices).filter_by(pool=SHARED_POOL).where(workers.c.seen_at >= _long_ago())
    found = [device for text in connection.scalars(live.order_by("seen_at")) for device in _DEVICES.validate_json(text)]
    return list({(device.node, device.name): device for device in found}.values())


def silent(connection: Connection) -> list[str]:
    return list(connection.scalars(select(workers.c.id).where(workers.c.seen_at < _long_ago())))


def forget(connection: Connection, gone: Collection[str]) -> None:
    connection.execute(delete(workers).where(workers.c.id.in_(gone)))


def _long_ago() -> float:
    return time.time() - LEASE_SECONDS
