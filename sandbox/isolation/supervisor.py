"""The trusted parent of one confined process. It applies the policy, enforces the limits and leaves nothing behind."""

import json
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from . import landlock, libc, namespaces, seccomp
from .policy import GIB, Policy

FREEZE, THAW = b"F", b"T"
SETUP_FAILED = 125
_POLL_SECONDS = 0.2
_DISK_POLL_SECONDS = 2.0


def supervise(
    policy: Policy, layers: list[str], control: socket.socket, turns: socket.socket | None, payload: Callable[[], None]
) -> NoReturn:
    """Run `payload` confined, until it ends or `control` closes. Then report on `control` how it ended.

    Whoever holds the other end of `turns` can freeze and thaw the payload.
    """
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    init = namespaces.enter() if "namespaces" in layers else None
    if not (child := os.fork()):
        control.close()
        if turns:
            turns.close()
        _run_confined(policy, layers, payload)
    with suppress(OSError):
        os.setpgid(child, child)
    # The payload's peers must see its sockets close when it dies.
    _close_all_but(1, 2, control.fileno(), turns.fileno() if turns else 2)

    limit = _watch(policy, child, control, turns)
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    returncode = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if init:
        os.kill(init, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    with suppress(OSError):
        control.sendall(json.dumps({"returncode": returncode, "limit": limit}).encode())
    os._exit(0)


def _close_all_but(*kept: int) -> None:
    edges = [0, *sorted(set(kept)), os.sysconf("SC_OPEN_MAX")]
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        os.closerange(low + 1, high)


def _run_confined(policy: Policy, layers: list[str], payload: Callable[[], None]) -> NoReturn:
    code = SETUP_FAILED
    try:
        _confine_self(policy, layers)
        code = 1
        payload()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _confine_self(policy: Policy, layers: list[str]) -> None:
    os.setpgid(0, 0)
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if "namespaces" in layers:
        namespaces.mount_own_folders()
        policy = replace(policy, writable=["/dev/shm"])
        if policy.gpu:
            # The driver writes to /proc/self, in child processes too.
            namespaces.seal_proc()
            policy = replace(policy, writable=["/dev/shm", "/proc"])
    if walled_in := policy.for_tool and "namespaces" in layers:
        namespaces.wall_in(policy)
    if policy.cores:
        os.sched_setaffinity(0, policy.cores)
    os.chdir(policy.scratch)
    os.environ.clear()
    os.environ.update(policy.env)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if policy.disk_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (policy.disk_bytes, policy.disk_bytes))
    libc.drop_capabilities()
    if "seccomp" in layers:
        contained = "namespaces" in layers or landlock.abi_version() >= landlock.SCOPED_ABI
        seccomp.restrict(signals_are_contained=contained, sockets_are_contained=walled_in)
    if "landlock" in layers:
        landlock.restrict(policy)


def _watch(policy: Policy, child: int, control: socket.socket, turns: socket.socket | None) -> str | None:
    """Returns when the payload should end, with the limit that it passed, if any."""
    woken, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    watched = [woken, control, *([turns] if turns else [])]
    polled = disk_polled = time.monotonic()
    frozen = False
    while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        ready = select.select(watched, [], [], None if frozen else _POLL_SECONDS)[0]
        if control in ready:
            break
        if woken in ready:
            os.read(woken, 4096)
        if turns in ready and turns:
            try:
                frozen = _take_turn(turns, child)
            except (OSError, EOFError):
                watched.remove(turns)
        now = time.monotonic()
        if now - polled >= _POLL_SECONDS:
            polled = now
            if limit := _passed_process_limit(policy, child):
                return limit
        if policy.disk_bytes is not None and now - disk_polled >= _DISK_POLL_SECONDS:
            disk_polled = now
            if _disk_use(policy.scratch) > policy.disk_bytes:
                return f"{policy.disk_bytes / GIB:.3g} GiB of files"
    return None


def _take_turn(turns: socket.socket, group: int) -> bool:
    if not (command := turns.recv(1)):
        raise EOFError
    os.killpg(group, signal.SIGSTOP if command == FREEZE else signal.SIGCONT)
    turns.sendall(command)
    return command == FREEZE


def _passed_process_limit(policy: Policy, group: int) -> str | None:
    processes = pages = 0
    for name in os.listdir("/proc"):  # noqa: PTH208
        with suppress(OSError, IndexError):
            if name.isdigit() and os.getpgid(int(name)) == group:
                processes += 1
                pages += int(Path(f"/proc/{name}/statm").read_text().split()[1])
    if processes > policy.processes:
        return f"{policy.processes} processes"
    if pages * resource.getpagesize() > policy.memory_bytes:
        return f"{policy.memory_bytes / GIB:.3g} GiB of memory"
    return None


def _disk_use(folder: str) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += max(Path(parent, name).lstat().st_blocks * 512, 4096)
    return total
