"""`python -m ...launch FD`: forks a supervisor for each command, since starting Python takes as long as a link.

Only the fork reads its command, so none has another's in its memory.
"""

import json
import os
import signal
import socket
import sys
import traceback
from typing import NoReturn

from . import seccomp
from .policy import Policy
from .supervisor import leave_fork_parent, supervise


def main() -> None:
    worker = socket.socket(fileno=int(sys.argv[1]))
    seccomp.available()  # Imported once, for every fork.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(worker, 1, 3)[1]:
        if os.fork() == 0:
            worker.close()
            _become_supervisor(*descriptors)
        for passed in descriptors:
            os.close(passed)


def _become_supervisor(request_pipe: int, control: int, output: int) -> NoReturn:
    try:
        leave_fork_parent(output)
        with os.fdopen(request_pipe, "rb") as pipe:
            request = json.load(pipe)
        policy = Policy.from_json(request["policy"])
        supervise(policy, request["layers"], socket.socket(fileno=control), None, lambda: _execute(request["command"]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _execute(command: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


if __name__ == "__main__":
    main()
