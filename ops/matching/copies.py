"""Finds the copies that a program must make too. It leaves out any other clone, and casts only where it has to."""

from collections import Counter

from .regions import keeps_rows
from .trace import ModuleTrace, TracedOp, TracedValue

_COPIES = ("clone", "_to_copy")


def needed_copies(trace: ModuleTrace, results: list[TracedValue]) -> set[TracedOp]:
    """Those without which a result would share memory that it did not, or a module inside would write to another's."""
    owners = Counter(_origin(each) for each in {*results})
    needed = set[TracedOp | None]()
    for result in results:
        if (origin := _origin(result)).op is None or owners[origin] > 1:
            needed.add(copy_behind(result))
    for call in trace.calls[:-1]:
        written = (copy_behind(each) for number in call.ops for each in trace.ops[number].written)
        needed |= {copy for copy in written if copy and copy.number not in call.ops}
    return {each for each in needed if each}


def copy_behind(value: TracedValue) -> TracedOp | None:
    """The clone or cast that made the value's memory, if one did."""
    while source := _shared_with(value):
        value = source
    return value.op if value.op and value.op.name in _COPIES else None


def _origin(value: TracedValue) -> TracedValue:
    """The value whose memory it would lie in, if no copy were made."""
    while source := (value.op.inputs[0] if value.op and keeps_rows(value.op) else _shared_with(value)):
        value = source
    return value


def _shared_with(value: TracedValue) -> TracedValue | None:
    """What it is a view of, or what was overwritten to make it."""
    if (op := value.op) is None or not op.inputs:
        return None
    is_view = getattr(op.function, "is_view", False) or op.name == "_unsafe_view"
    return op.inputs[0] if is_view else next(iter(op.written), None)
