"""The overview."""

from collections import Counter

from fastapi import Request, Response
from sqlalchemy import select

from ...records.common import DeviceState
from ...store import attempts
from ...store.db.schema import jobs
from ..page_route import page_router
from ..rendering import render
from ..visitors import Visiting

router = page_router()


@router.get("/")
def overview(request: Request, visitor: Visiting) -> Response:
    gateway = visitor.gateway
    with gateway.service.database.read() as connection:
        leaders = attempts.leaders(connection)
        again = attempts.measured_again(connection, leaders)
        running = Counter(connection.scalars(select(jobs.c.lane).where(jobs.c.state == "running")))
    devices = gateway.devices()
    return render(
        request,
        "home.html",
        live=True,
        queue=gateway.queue_state(),
        devices=[(device, _activity(device, devices, running[device.kind])) for device in devices],
        runs=gateway.runs.page(limit=20, done=False).items + gateway.runs.page(limit=3, done=True).items,
        leaders=leaders,
        again=again,
        recent=gateway.attempts(limit=10).items,
    )


def _activity(device: DeviceState, devices: list[DeviceState], running: int) -> str:
    """The queue knows which kind of device a job has, and not which one."""
    alike = sum(each.kind == device.kind and each.fault is None for each in devices)
    return "idle" if not running else "working" if alike == 1 else f"{running} running on {alike} devices"
