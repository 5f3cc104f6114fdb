"""What the tools that only MCP clients have return."""

from kernelloop.record import Record


class ProblemList(Record):
    problems: dict[str, str]
    """The summary of each, by name."""
    left_out: int = 0
    """How many more there are. Narrow the list with `match`."""


class AddedProblem(Record):
    id: str
    name: str
    format: str
    hides_builtin: bool = False
    """The name was a built-in problem's, and now means this one."""


class Exported(Record):
    attempt: str
    folder: str
    files: list[str]
