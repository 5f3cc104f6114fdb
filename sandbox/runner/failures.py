"""Turns a candidate's exception into a cause and a short message."""

from pathlib import Path

import torch

from kernelloop.errors import InvalidCandidate

from ..compile.intercept import BuildFailed
from ..ipc.messages import Failure
from ..ipc.outputs import UnsupportedValue
from ..ipc.tracebacks import own_frames, own_traceback
from ..languages import compile_error_code
from ..machine_faults import OUT_OF_MEMORY, code_of_error


def describe_failure(error: BaseException, folder: Path) -> Failure:
    if isinstance(error, InvalidCandidate):
        return Failure(status="invalid", code=error.code, message=str(error))
    if isinstance(error, UnsupportedValue):
        return Failure(status="invalid", code="unsupported_output", message=f"In the output, {error}.")
    text = own_traceback(error, folder)
    frames = own_frames(error, folder)
    path, line = (frames[-1].filename, frames[-1].lineno) if frames else ("", None)
    status, (code, advice) = "runtime_error", _cause(error)
    if isinstance(error, SyntaxError):
        status, code, advice, path, line = "compile_error", "syntax_error", "", error.filename or "", error.lineno
    elif compiler_code := compile_error_code(error):
        status, code, advice = "compile_error", code_of_error(error) or compiler_code, ""
    file = str(Path(path).relative_to(folder)) if folder in Path(path).parents else None
    return Failure(status=status, code=code, message=f"{text}\n{advice}".strip(), line=line, file=file)


def _cause(error: BaseException) -> tuple[str, str]:
    if isinstance(error, BuildFailed) or isinstance(error.__context__, BuildFailed):
        return "build_failed", ""
    if isinstance(error, SystemExit):
        return "early_exit", "The candidate must return its output, and not end the process."
    if isinstance(error, ModuleNotFoundError):
        return "missing_package", f"The package `{error.name}` is not installed where kernelloop runs."
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return OUT_OF_MEMORY, ""
    if isinstance(error, PermissionError):
        return "sandbox_refused", "A candidate has no network, and can write only to its working folder."
    if "illegal memory access" in str(error) or "misaligned address" in str(error):
        advice = "A kernel used a bad address; the line above is only where that was noticed. --sanitize finds it."
        return "illegal_memory_access", advice
    if "too many resources requested for launch" in str(error):
        return "exception", "A block may use 65,536 registers. Use fewer threads, or give the kernel __launch_bounds__."
    return code_of_error(error) or "exception", ""
