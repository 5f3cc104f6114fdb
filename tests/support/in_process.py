"""Runs the `kernelloop` command without a new interpreter, so that it finds the tests' fork parent warm."""

import contextlib
import io
import os
import signal
import subprocess
from unittest import mock

from kernelloop.cli.main import main


def run_in(folder, *arguments, env=None):
    """Returns what `subprocess.run` would."""
    argv, out, err, code = ["kernelloop", *map(str, arguments)], io.StringIO(), io.StringIO(), 0
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.enter_context(mock.patch("sys.argv", argv))
        stack.enter_context(mock.patch.dict(os.environ, env or {}))
        stack.enter_context(contextlib.chdir(folder))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        try:
            main()
        except SystemExit as ending:
            code = ending.code or 0
    return subprocess.CompletedProcess(argv, code, out.getvalue(), err.getvalue())
