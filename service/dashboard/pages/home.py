"""The overview."""

from collections import Counter

from fastapi import Request, Response

from ...records.common import DeviceState
from ...store import attempts, queue
from ..editions import Editions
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
        stages = queue.stages(connection)
    jobs, on_device = Counter[str](), Counter[str]()
    for each in stages:
        jobs[each.state if each.kind == "attempt" else each.kind] += each.jobs
        on_device[each.lane] += each.jobs * (each.state == "running" and each.stage not in ("build", "wait"))
    devices, editions = gateway.devices(), Editions(gateway.service.database)
    current = [each for each in leaders if editions.of(each.problem_id).is_newest]
    return render(
        request,
        "home.html",
        live=True,
        editions=editions,
        jobs=jobs,
        devices=[(device, _activity(device, devices, on_device[device.kind])) for device in devices],
        runs=gateway.runs.page(limit=20, done=False).items + gateway.runs.page(limit=3, done=True).items,
        leaders=sorted((each for each in current if not each.weak_problem), key=lambda each: -(each.low or 0)),
        weak=[each for each in current if each.weak_problem and not each.variant],
        again=again,
        recent=gateway.attempts(limit=10).items,
    )


def _activity(device: DeviceState, devices: list[DeviceState], running: int) -> str:
    """The queue knows which kind of device a job has, and not which one."""
    alike = sum(each.kind == device.kind and each.fault is None for each in devices)
    return "idle" if not running else "working" if alike == 1 else f"{running} running on {alike} devices"
