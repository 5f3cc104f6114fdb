"""Puts a workload's failure into words, and says so where the sandbox is the cause."""

import traceback
from pathlib import Path

from kernelloop.errors import ProblemError

from ...sandbox.ipc.tracebacks import own_traceback

_SANDBOX = "A workload runs in a sandbox"


def failure_text(error: BaseException, folder: Path) -> str:
    if isinstance(error, ProblemError):
        return str(error)
    return "\n".join(filter(None, [own_traceback(error, folder), _advice(error)]))


def _advice(error: BaseException | None) -> str | None:
    if error is None:
        return None
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, RuntimeError) and "does not require grad and does not have a grad_fn" in str(error):
        return "run(model) is called with gradients off. For a workload that trains, pass --backward."
    if isinstance(error, SystemExit):
        advice = "Put parse_args() and sys.exit() under `if __name__ == '__main__':`."
        return f"{_SANDBOX}, is imported, and gets no arguments. {advice}"
    if any("/multiprocessing/" in file or file.endswith("/dataloader.py") for file in files) and (
        isinstance(error, OSError) or "worker" in str(error)
    ):
        return f"{_SANDBOX}, where processes cannot share memory. Give its DataLoader num_workers=0."
    if isinstance(error, OSError) and any(file.endswith(("/socket.py", "/connection.py")) for file in files):
        return f"{_SANDBOX}, which has no network. Download what it needs first."
    if isinstance(error, PermissionError | FileNotFoundError) or "Permission denied" in str(error):
        path = getattr(error, "filename", None)
        flag = f"--allow-read {Path(str(path)).resolve() if path else 'PATH'}"
        return f"{_SANDBOX}: it reads only its own folder, and writes only under $TMPDIR. {flag} lets it read more."
    return _advice(error.__cause__ or error.__context__)
