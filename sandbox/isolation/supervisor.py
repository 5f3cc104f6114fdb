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
from .policy import Policy
from .usage import Usage

FREEZE, THAW = b"F", b"T"
SETUP_FAILED = 125
_POLL_SECONDS = 0.2


def leave_fork_parent(output: int) -> None:
    """A fork's first step. Its parent ignores its children's ends, which a supervisor must wait for."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)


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

    usage = Usage(policy, child)
    limit = _watch(usage, child, control, turns)
    has_ended = _has_ended(child)
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    _, status, used = os.wait4(child, 0)
    returncode = os.waitstatus_to_exitcode(status)
    was_killed = has_ended and returncode == -signal.SIGKILL
    limit = limit or usage.passed_limit_at_end(used.ru_maxrss * 1024 if was_killed else None)
    if init:
        os.kill(init, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    with suppress(OSError):
        control.sendall(
            json.dumps({"returncode": returncode, "limit": limit, "met_full_disk": usage.met_full_disk}).encode()
        )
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
    # Python would turn a Ctrl-C from outside into an exception, which looks like the payload's own.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "namespaces" in layers:
        policy = replace(
            policy, writable=namespaces.mount_own_folders(policy, seal_proc=policy.gpu or "mounts" in layers)
        )
    if "mounts" in layers or (policy.for_tool and "namespaces" in layers):
        namespaces.enter_private_root(policy, read_only="mounts" in layers)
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
        seccomp.restrict(
            signals_are_contained=contained, sockets_are_contained=policy.for_tool and "namespaces" in layers
        )
    if "landlock" in layers:
        landlock.restrict(policy)


def _watch(usage: Usage, child: int, control: socket.socket, turns: socket.socket | None) -> str | None:
    """Returns when the payload should end, with the limit that it passed, if any."""
    woken, waker = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    watched = [woken, control, *([turns] if turns else [])]
    polled = time.monotonic()
    frozen = False
    while not _has_ended(child):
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
            if limit := usage.passed_limit():
                return limit
    return None


def _has_ended(child: int) -> bool:
    return bool(os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT))


def _take_turn(turns: socket.socket, group: int) -> bool:
    if not (command := turns.recv(1)):
        raise EOFError
    os.killpg(group, signal.SIGSTOP if command == FREEZE else signal.SIGCONT)
    turns.sendall(command)
    return command == FREEZE
