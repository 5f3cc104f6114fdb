"""Every error that kernelloop raises on purpose. Each says whose fault it is, and has a message meant for them."""

from typing import Literal

FaultOwner = Literal["candidate", "problem", "infrastructure"]


class KernelloopError(Exception):
    """`verdict_for` turns one into a verdict. Exit codes and retries follow from its `owner` too."""

    owner: FaultOwner = "infrastructure"
    code = "internal"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code


class InvalidCandidate(KernelloopError):
    """The candidate does not have the form that the problem asks for."""

    owner = "candidate"


class ProblemError(KernelloopError):
    """The problem, or the way it was asked for, is at fault."""

    owner = "problem"
    code = "bad_problem"


class Refused(ProblemError):
    """The server did not take the request. `status` is the HTTP status."""

    def __init__(self, message: str, code: str, status: int = 400, retry_after: int | None = None) -> None:
        super().__init__(message, code)
        self.status = status
        self.retry_after = retry_after
        if status == 429:  # The server is busy. Nothing is wrong with the request.
            self.owner = "infrastructure"


class NotFound(Refused):
    def __init__(self, message: str, code: str = "not_found") -> None:
        super().__init__(message, code, 404)


class InfraError(KernelloopError):
    """kernelloop or the machine is at fault."""


class Unavailable(InfraError):
    """The server, its database or its disk is at fault. Nothing was half done, so the call can be made again."""

    def __init__(self, message: str, code: str = "unavailable") -> None:
        super().__init__(message, code)


class ToolchainError(InfraError):
    """This machine cannot build the request. The message says what is missing and how to get it."""

    code = "toolchain"


class Cancelled(InfraError):
    """The caller no longer wants the verdict."""

    def __init__(self, message: str = "The attempt was cancelled.") -> None:
        super().__init__(message, "cancelled")


def unwritable_home(error: OSError) -> Unavailable:
    message = f"Cannot write to {error.filename}: {error.strerror}. Set KERNELLOOP_HOME to a writable folder."
    return Unavailable(message, "unwritable_home")
