"""The device pool that uses a Ray cluster: one actor for each GPU, and one for each node's CPU.

Ray reserves the GPUs, carries the calls and notices dead nodes. It retries nothing, since the queue decides that.
"""

import contextlib
import logging
import math
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelloop.errors import Cancelled, Unavailable

from ...problems.spec import Problem
from ...problems.text import is_native
from ...sandbox.options import Stage
from ...sandbox.verdict import ProblemReport, Verdict, verdict_for
from ..records.common import DeviceState
from ..records.placement import Place
from .cluster_bench import RemoteBench
from .cluster_node import DeviceActor, version
from .device_pool import Assignment, DeviceLost

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_START_SECONDS = 60.0
_CANCELLED = verdict_for(Cancelled())


@dataclass(eq=False)
class _Member:
    node: str
    actor: Any
    builds_for_others: bool
    asked: Any
    """The call that asks for its device's state."""
    device: DeviceState | None = None
    has_answered: bool = False
    failed_at: float | None = None
    load: int = 0
    sending: threading.Lock = field(default_factory=threading.Lock)


class RayPool:
    shares_fate = False

    def __init__(self, address: str) -> None:
        try:
            _check_reachable(address)
            ray.init(address=address, log_to_driver=False, logging_level=logging.WARNING)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise Unavailable(f"Cannot join the Ray cluster at {address}: {error}", "no_cluster") from None
        self._members: dict[tuple[str, str], _Member] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._refresh(_START_SECONDS)
        if not self.devices():
            raise Unavailable(f"No node at {address} can judge. Each needs kernelloop installed.", "no_cluster")
        threading.Thread(target=self._keep_fresh, name="cluster", daemon=True).start()

    def devices(self) -> list[DeviceState]:
        return [member.device for member in self._members.values() if member.device]

    def slots(self, devices: Sequence[DeviceState]) -> int:
        """An attempt spends about three times as long building as on its GPU."""
        return sum(4 if device.kind == "cuda" else 2 for device in devices)

    def evaluate(
        self, assignment: Assignment, source: str, cancel: threading.Event, on_stage: Callable[[Stage], None]
    ) -> Verdict:
        assignment = self._on_one_model(assignment)
        built, builds = self._prebuild(assignment, source, cancel, on_stage)
        if built is not None:
            return built
        call = secrets.token_hex(8)
        with self._using(self._able(assignment)) as member:
            if not _send_data(member, assignment.problem, cancel):
                return _CANCELLED
            news = member.actor.evaluate.remote(call, assignment.problem, source, assignment.options, builds)
            while _arrives(news, cancel):
                item = ray.get(next(news))
                if isinstance(item, Verdict):
                    return item
                on_stage(item)  # pyright: ignore[reportArgumentType]
            member.actor.cancel.remote(call)
        return _CANCELLED

    def describe(self, assignment: Assignment) -> ProblemReport:
        with self._using(self._able(assignment)) as member:
            _send_data(member, assignment.problem, threading.Event())
            return ray.get(member.actor.describe.remote(assignment.problem, assignment.options))  # pyright: ignore

    def open_bench(
        self, assignment: Assignment, models: Sequence[str], stop: threading.Event, on_wait: Callable[[], None]
    ) -> RemoteBench:
        bench_id = secrets.token_hex(8)
        with contextlib.ExitStack() as using:
            member = using.enter_context(self._using(self._able(assignment)))
            if not _send_data(member, assignment.problem, stop):
                raise Cancelled
            ray.get(member.actor.open_bench.remote(bench_id, assignment.problem, assignment.options, [*models]))
            bench = RemoteBench(member.actor, bench_id, assignment.id, stop, on_wait)
            bench.closing.push(using.pop_all())
        return bench

    def close(self) -> None:
        self._closed.set()
        ray.shutdown()

    def _prebuild(
        self, assignment: Assignment, source: str, cancel: threading.Event, on_stage: Callable[[Stage], None]
    ) -> tuple[Verdict | None, bytes | None]:
        """Builds on a node that has no GPU: a verdict if that settles it, and otherwise what to take to the GPU.

        Skipping it costs only time, since a GPU's node builds whatever it lacks.
        """
        builders = [each for each in self._members.values() if each.builds_for_others and each.device]
        arch = next((device.arch for each in self._able(assignment) if (device := each.device)), None)
        if not builders or arch is None or not ("cpp_extension" in source or is_native(source)):
            return None, None
        on_stage("build")
        with self._using(builders) as member:
            if not _send_data(member, assignment.problem, cancel):
                return _CANCELLED, None
            pending = member.actor.prebuild.remote(assignment.problem, source, assignment.options, arch)
            if not _arrives(pending, cancel):
                return _CANCELLED, None
            verdict, builds = ray.get(pending)
        if verdict.status == "compile_error":
            return verdict.model_copy(update={"environment": None, "options": assignment.options}), None
        return None, builds

    def _on_one_model(self, assignment: Assignment) -> Assignment:
        """A build is for one model of GPU, so the model is settled first: that of the device with the least to do."""
        with self._using(self._able(assignment)) as member:
            device = member.device
        return replace(assignment, place=Place(device.kind, device.hardware)) if device else assignment

    def _able(self, assignment: Assignment) -> list[_Member]:
        name = assignment.options.device
        return [
            member
            for member in self._members.values()
            if (device := member.device) and device.fault is None and assignment.place.has(device)
            if ":" not in name or name == device.name
        ]

    @contextlib.contextmanager
    def _using(self, members: list[_Member]) -> Iterator[_Member]:
        """The least busy of them."""
        if not members:
            raise DeviceLost("no device for it is in service")
        with self._lock:
            member = min(members, key=lambda each: (each.load, random.random()))
            member.load += 1
        try:
            yield member
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            member.device = None
            raise DeviceLost(f"its node {member.node} was lost ({type(error).__name__})") from error
        finally:
            with self._lock:
                member.load -= 1

    def _keep_fresh(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            try:
                self._refresh(0)
            except Exception as error:
                log.warning("Cannot read the cluster's state: %s", error)

    def _refresh(self, patience: float) -> None:
        """Follow nodes as they join and leave, and take in what their actors have said of their devices."""
        members = {}
        for node in ray.nodes():
            gpus, has_cpu = int(node["Resources"].get("GPU", 0)), node["Resources"].get("CPU", 0) > 0
            for device in ["cpu"] * has_cpu + [f"gpu {index}" for index in range(gpus)] if node["Alive"] else []:
                known = self._members.get(key := (node["NodeID"], device))
                if known is None or time.monotonic() - (known.failed_at or math.inf) > _RETRY_SECONDS:
                    known = _start_member(node, Place("cpu" if device == "cpu" else "cuda"), builds=not gpus)
                members[key] = known
        asked = {member.asked: member for member in members.values() if member.failed_at is None}
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=patience)[0] if asked else []:
            _hear(asked[answer])
        self._members = members


def _check_reachable(address: str) -> None:
    """Ray itself would try a wrong address for many minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        if not port.isdecimal() or int(port) > 65535 or "/" in host:
            raise ValueError("give the head's HOST:PORT, or auto")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


def _start_member(node: dict[str, Any], place: Place, *, builds: bool) -> _Member:
    actor: Any = (
        ray.remote(DeviceActor)
        .options(
            num_cpus=0,
            num_gpus=int(place.lane == "cuda"),
            max_concurrency=1000,
            max_restarts=0,
            max_task_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        .remote(place, version(), int(node["Resources"].get("CPU", 0)))
    )
    return _Member(f"{node['NodeManagerHostname']}/{node['NodeID'][:6]}", actor, builds, actor.device.remote())


def _hear(member: _Member) -> None:
    try:
        device: Any = ray.get(member.asked)
    except RayError as error:
        # An actor that has worked before is replaced at once. One that never started would only fail again.
        member.failed_at = time.monotonic() - _RETRY_SECONDS * member.has_answered
        member.device = None
        log.error("Node %s is out of service: %s", member.node, str(error).strip().splitlines()[-1])
    else:
        member.device, member.has_answered = device and device.model_copy(update={"node": member.node}), True
        member.asked = member.actor.device.remote()


def _send_data(member: _Member, problem: Problem, cancel: threading.Event) -> bool:
    """Send the data files that its node lacks, a chunk at a time. False if that was cancelled."""
    if not (blobs := {blob.digest: blob for blob in problem.data.values()}):
        return True
    with member.sending:
        missing: Any = ray.get(member.actor.missing_blobs.remote(list(blobs)))
        for digest in missing:
            transfer = secrets.token_hex(8)
            for chunk in blobs[digest].chunks():
                if cancel.is_set():
                    return False
                ray.get(member.actor.receive_blob.remote(transfer, chunk, None))
            ray.get(member.actor.receive_blob.remote(transfer, b"", digest))
    return True


def _arrives(pending: Any, cancel: threading.Event) -> bool:
    while not cancel.is_set():
        if ray.wait([pending], timeout=1)[0]:
            return True
    return False
