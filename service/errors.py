"""Why the service did not do what it was asked. The same errors are raised in-process and over REST."""

from ..problems.errors import ProblemError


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
