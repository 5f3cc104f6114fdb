"""A server's worker, as a process of its own. The server starts it with one end of a socket pair.

In come single bytes: `w` to look at the queue, and `d` to finish what is running and exit. At the end of input it
puts back what is running and exits. Out go lines: the id of each job that changes, and an empty line as a pulse.
"""

import argparse
import contextlib
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable

from kernelloop.errors import ProblemError, Unavailable

from ..logs import start_logging
from ..store.db.database import Database
from .backend import Backend
from .machine import MachineBackend
from .worker import Worker


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("descriptor", type=int)
    parser.add_argument("--slots", type=int)
    parser.add_argument("--ray")
    arguments = parser.parse_args()
    link = socket.socket(fileno=arguments.descriptor)
    link.set_inheritable(False)
    sending = threading.Lock()

    def send(line: str) -> None:
        with sending, contextlib.suppress(OSError):
            link.sendall(f"{line}\n".encode())

    start_logging("worker")
    try:
        backend = _backend(arguments.ray, warm_up=arguments.slots != 0)
        worker = Worker(Database(), backend, send, shared=True, slots=arguments.slots)
    except (Unavailable, ProblemError) as error:
        send(f"!{' '.join(str(error).split())}")
        sys.exit(1)
    signal.signal(signal.SIGTERM, lambda *_: link.shutdown(socket.SHUT_RD))
    _obey(link, worker, send)
    worker.close()
    backend.close()


def _backend(ray_address: str | None, *, warm_up: bool) -> Backend:
    if ray_address is None:
        backend = MachineBackend(warm=True)
        if warm_up:
            backend.warm_up()
        return backend
    try:
        from .cluster import RayBackend
    except ModuleNotFoundError as error:
        raise Unavailable(f"--ray needs {error.name}: pip install ray", "missing_package") from None
    return RayBackend(ray_address)


def _obey(link: socket.socket, worker: Worker, send: Callable[[str], None]) -> None:
    draining, ticked_at, arrivals = False, None, select.poll()
    arrivals.register(link, select.POLLIN)
    while not (draining and worker.is_idle):
        if worker.ticked_at != ticked_at:
            ticked_at = worker.ticked_at
            send("")
        if not arrivals.poll(100 if draining else 1000):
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
