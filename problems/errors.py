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
