"""A server's worker, as a process of its own. The server starts it with one end of a socket pair.

In come single bytes: `w` to look at the queue, and `d` to finish what is running and exit. At the end of input it
puts back what is running and exits. Out go lines: the id of each job that changes, and an empty line as a pulse.
"""

import argparse
import contextlib
import signal
import socket
import sys
import threading
from collections.abc import Callable

from kernelloop.errors import ProblemError, Unavailable

from ...sandbox.isolation.handle import is_readable
from ..logs import start_logging
from ..store.db.database import Database
from ..worker.device_pool import DevicePool
from ..worker.machine import MachinePool
from ..worker.worker import Worker
from ..workloads.hosted import HostedStudies


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("descriptor", type=int)
    parser.add_argument("--slots", type=int)
    parser.add_argument("--ray")
    parser.add_argument("--share-model", action="append", default=[])
    arguments = parser.parse_args()
    link = socket.socket(fileno=arguments.descriptor)
    link.set_inheritable(False)
    sending = threading.Lock()

    def send(line: str) -> None:
        with sending, contextlib.suppress(OSError):
            link.sendall(f"{line}\n".encode())

    start_logging("worker")
    try:
        device_pool = _device_pool(arguments.ray, warm_up=arguments.slots != 0)
        studies = HostedStudies(database := Database(), device_pool, arguments.share_model, send)
        worker = Worker(database, device_pool, send, shared=True, slots=arguments.slots, run_study=studies.carry_out)
    except (Unavailable, ProblemError) as error:
        send(f"!{' '.join(str(error).split())}")
        sys.exit(1)
    signal.signal(signal.SIGTERM, lambda *_: link.shutdown(socket.SHUT_RD))
    _serve_commands(link, worker, send)
    worker.close()
    device_pool.close()


def _device_pool(ray_address: str | None, *, warm_up: bool) -> DevicePool:
    if ray_address is None:
        device_pool = MachinePool(warm=True)
        if warm_up:
            device_pool.warm_up()
        return device_pool
    try:
        from ..worker.cluster import RayPool
    except ModuleNotFoundError as error:
        raise Unavailable(f"--ray needs {error.name}: pip install ray", "missing_package") from None
    return RayPool(ray_address)


def _serve_commands(link: socket.socket, worker: Worker, send: Callable[[str], None]) -> None:
    draining, ticked_at = False, None
    while not (draining and worker.is_idle):
        if worker.ticked_at != ticked_at:
            ticked_at = worker.ticked_at
            send("")
        if not is_readable(link, 0.1 if draining else 1):
            continue
        try:
            orders = link.recv(65536)
        except OSError:
            return
        if not orders:
            return
        if b"d" in orders:
            draining = True
            worker.drain()
        if b"w" in orders:
            worker.wake()


if __name__ == "__main__":
    main()
