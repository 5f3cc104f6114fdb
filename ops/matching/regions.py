"""Parts of a trace, and what they compute.

A pattern finds a region's borders by its dataflow. It then runs the region on random values in fp64, and compares that
with the operator's reference. So every spelling of a formula matches, and a formula that only looks alike does not.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .branches import is_rare_branch
from .trace import TracedOp, TracedValue

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FLOATS = (*KERNEL_DTYPES, torch.float64)
_RESHAPES = {"view", "_unsafe_view", "reshape", "clone", "alias", "detach", "contiguous"}
_UNTAGGED = {"gelu", "leaky_relu", "hardswish", "floor_divide", "hardtanh", "threshold", "softplus", "elu"}
"""Pointwise, but not tagged so in every version of torch."""
_TOLERANCE = 1e-5
"""It admits constants written with six digits, and tells GELU from its tanh form."""


class Subgraph(NamedTuple):
    ops: list[TracedOp]
    """In the order in which they ran."""
    inputs: list[TracedValue]

    def has(self, *names: str) -> bool:
        return any(op.name in names for op in self.ops)


def region_above(roots: Iterable[TracedValue], stops: Callable[[TracedValue], Any]) -> Subgraph:
    """All that the roots are computed from, back to the values at which it `stops`, and to the call's own."""
    ops, inputs, waiting = set[TracedOp](), set[TracedValue](), [*roots]
    while waiting:
        if (value := waiting.pop()).op is None or stops(value):
            inputs.add(value)
        elif value.op not in ops:
            ops.add(value.op)
            waiting += value.op.inputs
    return Subgraph(sorted(ops, key=lambda op: op.number), sorted(inputs, key=lambda x: (x.number, x.path or "")))


def recipe_of(value: TracedValue) -> Any:
    """Equal for two values that the same operators make from the same sources."""
    if (op := value.op) is None:
        return value
    given = tree_map(lambda x: recipe_of(x) if isinstance(x, TracedValue) else repr(x), (op.args, op.kwargs))
    return op.function, op.outputs.index(value), given


def dominators(root: TracedValue, passes: Callable[[TracedOp], bool]) -> Iterator[TracedValue]:
    """Nearest first, each value from which alone, with weights and constants, such operators compute the root."""
    frontier = {root}
    while reachable := [value.op for value in frontier if value.op and passes(value.op)]:
        op = max(reachable, key=lambda each: each.number)
        frontier = {x for x in frontier if x.op is not op} | {x for x in op.inputs if not x.is_fixed}
        if len(frontier) == 1:
            yield from frontier


def is_pointwise(op: TracedOp) -> bool:
    """In-place forms count too."""
    packet = getattr(torch.ops.aten, op.name.removesuffix("_"), None)
    twin = getattr(packet, getattr(op.function, "_overloadname", None) or "", None) if packet else None
    tags = getattr(twin, "tags", ())
    return (torch.Tag.pointwise in tags or op.name in _UNTAGGED) and torch.Tag.nondeterministic_seeded not in tags


def keeps_rows(op: TracedOp) -> bool:
    """Whether its result is its input, as a matrix whose rows are the last dimension, in another shape or precision."""
    if op.name not in (*_RESHAPES, "_to_copy") or len(op.outputs) != 1:
        return False
    before, after = op.inputs[0].tensor, op.outputs[0].tensor
    is_same_kind = before.dtype == after.dtype or (before.dtype in _FLOATS and after.dtype in _FLOATS)
    return is_same_kind and before.device == after.device and before.shape[-1:] == after.shape[-1:]


def rows_behind(value: TracedValue) -> TracedValue:
    """Looks back through views and casts."""
    return rows_behind(value.op.inputs[0]) if value.op and keeps_rows(value.op) else value


def fits_in(value: TracedValue, dtype: torch.dtype) -> bool:
    """Whether a cast to that dtype loses nothing: the value is no wider, or was cast from one that is not."""
    if torch.promote_types(value.tensor.dtype, dtype) == dtype:
        return True
    return bool(value.op and keeps_rows(value.op) and fits_in(value.op.inputs[0], dtype))


def readers_of(value: TracedValue) -> list[TracedOp]:
    """Looks ahead through views and casts."""
    return [x for op in value.users for x in (readers_of(op.outputs[0]) if keeps_rows(op) else [op])]


def sums_in(value: TracedValue) -> list[tuple[TracedValue, TracedValue]]:
    """The ways to read it as a branch plus a residual, with the later branch first."""
    op = value.op
    if not op or op.name not in ("add", "add_") or op.kwargs or len(op.inputs) != 2:
        return []
    if any(each.is_fixed or each.tensor.shape != value.tensor.shape for each in op.inputs):
        return []
    later, earlier = sorted(op.inputs, key=lambda each: -each.number)
    return [(later, earlier), (earlier, later)]


def constants_in(ops: Iterable[TracedOp]) -> list[float]:
    """The positive numbers among their arguments, but for sizes and dimensions."""
    found: list[Any] = []
    for op in ops:
        takes_integers = op.name.removesuffix("_") in ("mul", "div", "full", "scalar_tensor")
        for leaf in (*op.args, *op.kwargs.values()):
            leaf = leaf.item() if isinstance(leaf, torch.Tensor) and leaf.numel() == 1 else leaf
            found += [leaf] if type(leaf) is float or (type(leaf) is int and takes_integers) else []
    return [*dict.fromkeys(float(each) for each in found if 0 < each < torch.inf)]


def random_like(values: Iterable[TracedValue]) -> dict[TracedValue, torch.Tensor]:
    """The same in every call. Floats are normal, and a boolean is true at random and at the start of each row."""
    drawn = {}
    for seed, value in enumerate(values):
        like = value.tensor
        normal = torch.randn(like.shape, generator=torch.Generator(like.device).manual_seed(seed), device=like.device)
        if like.dtype == torch.bool:
            normal[..., :1] = 1
            drawn[value] = torch.empty_like(like).copy_(normal > 0)
        else:
            drawn[value] = torch.empty_like(like, dtype=torch.float64).copy_(normal)
    return drawn


def replay(
    roots: list[TracedValue], given: Mapping[TracedValue, torch.Tensor], explained: Collection[TracedOp] = ()
) -> list[torch.Tensor]:
    """What the roots would be with these values, in fp64 and without any cast to a narrower type.

    They are NaN, and so close to nothing, if other values could take a rare branch that is not `explained`.
    """
    known, is_unsure = dict(given), False

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, TracedValue):
            return known[leaf] if leaf in known else _wide(leaf.tensor)
        return torch.float64 if isinstance(leaf, torch.dtype) and leaf in _FLOATS else leaf

    for op in region_above(roots, given.__contains__).ops:
        old = {value: argument(value) for value in op.written}
        known |= {value: tensor.clone() for value, tensor in old.items()}
        args, kwargs = tree_map(argument, (op.args, op.kwargs))
        is_unsure |= is_pointwise(op) and op not in explained and is_rare_branch(op, [*args, *kwargs.values()])
        outputs = (_wide(each) for each in tree_leaves(_in_fp64(op, args, kwargs)) if isinstance(each, torch.Tensor))
        known |= old | {x: y for x, y in zip(op.outputs, outputs, strict=True) if x not in given}
    return [argument(root) * torch.nan if is_unsure else argument(root) for root in roots]


def _in_fp64(op: TracedOp, args: Any, kwargs: Any) -> Any:
    if op.name == "_softmax":  # Its last argument asks for fp32 from fp16.
        return op.function(*args[:2], False)
    if op.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        return args[0].reshape(args[1])  # On a GPU, attention gives other strides in fp64.
    return op.function(*args, **kwargs)


def are_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if got.numel() != wanted.numel():
        return False
    difference = (got.reshape(wanted.shape) - wanted).abs()
    return bool((difference <= _TOLERANCE * (wanted.abs() + wanted.square().mean().sqrt())).all())


def first_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Enough to try a formula that treats each row alike."""
    return tensor.reshape(-1, tensor.shape[-1])[:64]


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in _FLOATS else tensor
