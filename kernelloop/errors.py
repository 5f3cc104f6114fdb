"""Faults that have a known owner, and a message meant for that owner."""


class ProblemError(Exception):
    """The problem, or the way it was asked for, is at fault."""

    def __init__(self, message: str, code: str = "bad_problem") -> None:
        super().__init__(message)
        self.code = code


class InvalidCandidate(Exception):
    """The candidate does not have the form that the problem asks for."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Refused(ProblemError):
    """The request is at fault. `status` is its HTTP status."""

    def __init__(self, message: str, code: str, status: int = 400, retry_after: int | None = None) -> None:
        super().__init__(message, code)
        self.status = status
        self.retry_after = retry_after


class NotFound(Refused):
    def __init__(self, message: str, code: str = "not_found") -> None:
        super().__init__(message, code, 404)


class Unavailable(Exception):
    """The server, its database or its disk is at fault. Nothing was half done, so the call can be made again."""

    def __init__(self, message: str, code: str = "unavailable") -> None:
        super().__init__(message)
        self.code = code


def unwritable_home(error: OSError) -> Unavailable:
    message = f"Cannot write to {error.filename}: {error.strerror}. Set KERNELLOOP_HOME to a writable folder."
    return Unavailable(message, "unwritable_home")


class InfraError(Exception):
    """We, or the machine, are at fault."""

    def __init__(self, message: str, code: str = "internal") -> None:
        super().__init__(message)
        self.code = code


class Cancelled(Exception):
    """The caller no longer wants the verdict."""


class ToolchainError(Exception):
    """This machine cannot build the request. The message says what is missing and how to get it."""
