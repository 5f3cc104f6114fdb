"""What matching leaves in a profile and in a target's folder. Free of torch."""

from kernelloop.record import Record

PROGRAMS_FILE = "programs.json"


class OperatorMatch(Record):
    operator: str
    count: int
    """Of the places in the model that compute it."""


class NearMiss(Record):
    """A module computes something like an operator, but the kernel cannot stand for it."""

    operator: str
    module: str
    reason: str


class FusedProgram(Record):
    lines: list[str]
    """The body of a function of `module`, `index`, `args` and `kwargs`."""
    requires: list[str]
    """Conditions on the call's sizes."""


class ProgramChoice(Record):
    kind: list[str]
    """What `kind_of` gives for each of the `facts`."""
    programs: list[int]
    """The first whose conditions hold is run. If none do, the module is."""


class TargetPrograms(Record):
    """How the library computes each kind of call of one target."""

    operators: list[str]
    tuned: list[str] = []
    """The operators whose knobs are worth a search."""
    index: str | None
    """An expression for the module's place in a stack of layers."""
    facts: list[str]
    """Expressions that tell the kinds of call apart."""
    programs: list[FusedProgram]
    choices: list[ProgramChoice]
