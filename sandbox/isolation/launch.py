"""`python -m ...launch CONTROL_FD LAYERS COMMAND...`, with the policy on standard input: supervises one command."""

import os
import signal
import socket
import sys

from .policy import Policy
from .supervisor import supervise


def main() -> None:
    control, layers, *command = sys.argv[1:]
    policy = Policy.from_json(sys.stdin.read())

    def execute() -> None:
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            print(f"{command[0]}: {error.strerror}", file=sys.stderr, flush=True)
            os._exit(127)

    supervise(policy, layers.split(","), socket.socket(fileno=int(control)), None, execute)


if __name__ == "__main__":
    main()
