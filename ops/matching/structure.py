"""Names what a module computes, so that a kernel for it can be found again for another model."""

from hashlib import sha256

from .trace import ModuleTrace, TracedValue

_COPIES = {"clone", "_to_copy", "_unsafe_view"}
"""Whether these are called depends on sizes, strides and dtypes."""


def structure_of(trace: ModuleTrace) -> str:
    """A digest of the operators and of what each reads. Sizes, constants, views and the names of classes are left out.

    The paths of weights and arguments are in it, since a kernel finds them by those.
    """
    names: dict[TracedValue, str] = {}
    computed = []
    for op in trace.ops:
        inputs = sorted(names.get(each, each.path or "") for each in op.inputs)
        if inputs and (op.name in _COPIES or getattr(op.function, "is_view", False)):
            name = inputs[0]
        else:
            computed.append(name := _digest([op.name.removesuffix("_"), *inputs]))
        names |= dict.fromkeys(op.outputs, name)
    return _digest(sorted(computed))


def _digest(parts: list[str]) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:16]
